# spec/branching.py explains the three parts that this function plays.
def parallel(*branches, **options):
    if len(branches) == 1 and type(branches[0]) == "list":
        branches = branches[0]
    order = _call("parallel", [[type(each) for each in branches]], options)
    part = _call("_fork", [order])
    if part != None:
        branches[part]()
        _call("_end_branch")
    results = [None] * len(branches)
    for position in order:
        results[position] = branches[position]()
    return results
