"""Lists all that programs may rely on. Run it to record a release's surface."""

import inspect

import click

import commsan
from commsan.cli.group import COMMANDS, main
from commsan.knowledge.causes.catalogue import CAUSES


def public_surface():
    for name in commsan.__all__:
        yield f"name {name}"
        thing = getattr(commsan, name)
        if not (isinstance(thing, type) and issubclass(thing, Exception)):
            for place, each in enumerate(inspect.signature(thing).parameters.values()):
                where = "keyword" if each.kind is each.KEYWORD_ONLY else place
                yield f"argument {name} {each.name} {where}"
    for name in COMMANDS:
        for option in main.get_command(click.Context(main), name).params:
            flags = (*option.opts, *option.secondary_opts)
            yield from (f"flag {name} {flag}" for flag in flags if flag.startswith("-"))
    yield from (f"cause {cause}" for cause in CAUSES)


if __name__ == "__main__":
    print(*sorted(public_surface()), sep="\n")
