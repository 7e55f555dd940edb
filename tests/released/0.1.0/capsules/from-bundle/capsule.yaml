capsule_version: 1
capsule_id: sha256:9dd51b542d2ca0653df0c0461eddf13003d6688ec9391c5cf0c1cfba2ab5f47e
class: faultbox-bundle-replay
class_version: 0.1.0
scenario: test_no_entry_is_lost fails with seed 7
source:
  kind: faultbox_bundle
  run_id: dd5bcde37efb4b59a32dd708badc5083
  bundle: run.fb
  test: test_no_entry_is_lost
  spec: faultbox.star
  conclusion: failed
  captured_at: '2026-12-25T14:43:00Z'
inputs:
  bundle_digest: sha256:c37b5e9dd4a94ede4b4d7678c7ec3ef8562bd0cac7039b277d5902abfa866fd8
oracle:
  type: deterministic_rerun
  success_condition: the test fails again for the recorded reason
  failure_signature: the journal lost an entry, déjà vu
replay:
  command: faultbox replay "$FAULTBOX_CAPSULE/run.fb" --test test_no_entry_is_lost
  command_mode: shell
  required_quality: semantically_identical
cost:
  max_wall_time_sec: 3600
replays:
- at: '2026-12-25T14:43:02Z'
  outcome: fail_reproduced
  replay_quality: semantically_identical
  command: faultbox replay "$FAULTBOX_CAPSULE/run.fb" --test test_no_entry_is_lost
  exit_code: 2
  duration_ms: 3206
  kept_lease: false
  note: the command failed with the captured signature
promotion:
  regression: true
  promoted_at: '2026-12-25T14:43:05Z'
