"""Services, rules, events, verdicts and coded errors. No I/O."""
