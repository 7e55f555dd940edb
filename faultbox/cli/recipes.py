"""faultbox recipes"""


def list_recipes() -> int:
    """List the built-in protocol faults.

    Example:
        faultbox recipes list
    """
    from tabulate import tabulate

    from faultbox.spec.recipes import recipe_files

    for file in recipe_files():
        rows = [(f"  {each.name}({each.keywords})", each.summary) for each in file.recipes]
        print(
            file.load_line,
            tabulate(rows, tablefmt="plain", preserve_whitespace=True),
            sep="\n",
            end="\n\n",
        )
    print("Each also takes probability=, label=, nth= and after=.")
    return 0


def show_recipes(name: str) -> int:
    """Print the source of one protocol's recipes.

    Args:
        name: A protocol, such as redis.

    Example:
        faultbox recipes show postgres
    """
    from faultbox.spec.recipes import recipe_file

    file = recipe_file(name)
    print(f"# {file.load_line}\n\n{file.source}", end="")
    return 0
