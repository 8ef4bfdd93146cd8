"""Conversion of the command line's arguments to a `Command`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

import endorl
from endorl.cli.commands import AnyCommand, Command, Reproduce
from endorl.config import infer_algorithm
from endorl.experiments.config import EXPERIMENTS, get_default_config

_MOTION_FLAGS = {"--motion": "--motion=True", "--no-motion": "--motion=False"}
_CONSTRUCTOR_REGISTRY = ConstructorRegistry()


@_CONSTRUCTOR_REGISTRY.primitive_rule
def _parse_dict_as_json(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if info.type_origin is not dict:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda tokens: json.loads(tokens[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def parse_arguments(argv: Sequence[str]) -> Command:
    """Parse the arguments that follow the program name.

    In decreasing precedence, settings come from flags, the config file, the preset, and the stored
    settings of a resumed run.
    """
    options: dict[str, Any] = {"prog": "endorl", "registry": _CONSTRUCTOR_REGISTRY}
    command: Any
    # `motion` is an optional Boolean, for which tyro requires a value.
    argv = [
        _MOTION_FLAGS.get(x, x) if following not in ("True", "False", "None") else x
        for x, following in zip_longest(argv, argv[1:])
    ]
    if "--reward" in argv[:-1]:
        # An expression with a leading minus would be parsed as a flag.
        index = argv.index("--reward")
        if not argv[index + 1].startswith("--"):
            argv[index : index + 2] = [f"--reward={argv[index + 1]}"]
    if argv[:1] == ["reproduce"]:
        # Each experiment has flags of its own, which tyro takes from the default's type.
        name = next((x for x in argv if x in EXPERIMENTS), "endogenous-representation")
        template = Reproduce(tyro.MISSING, tyro.MISSING, get_default_config(name))
        command = tyro.cli(Reproduce, args=argv[1:], default=template, prog="endorl reproduce")
    else:
        command = tyro.cli(AnyCommand, args=argv, description=endorl.__doc__, **options)
    base_settings = command.read_base_settings()
    if base_settings is not None and base_settings != type(base_settings)():
        default = replace(command, settings=base_settings)
        command = tyro.cli(type(command), args=argv[1:], default=default, **options)
    if argv[0] == "train" and command.settings.algo == "auto":
        # A flag selects its algorithm even if it has the default value.
        algo = infer_algorithm(x.removeprefix("--") for x in argv if x.startswith("--"))
        command = replace(command, settings=replace(command.settings, algo=algo))
    return command
