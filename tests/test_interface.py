"""The layout of the project, and the stable names that users' programs depend on."""

import importlib
import inspect
import pkgutil
import pydoc
import sys

import pytest
from helpers import ROOT, run_cli

import btseg
from btseg.cli import build_parser
from btseg.config.presets import make_recipe
from btseg.utils.files import read_json
from btseg.utils.output_directory import describe_differences

RELEASED_INTERFACE = read_json(ROOT / "tests/stored/release-0.2/interface.json")
COMMANDS = list(RELEASED_INTERFACE["commands"])
ADDED_FUNCTIONS = ["compare", "compute_metrics", "crossvalidate", "load_model", "survival", "synthesize"]
SUBPACKAGES = [module.name for module in pkgutil.iter_modules(btseg.__path__) if module.ispkg]


def format_parameter(parameter):
    if parameter.kind is parameter.VAR_KEYWORD:
        return "**"
    if parameter.default is parameter.empty:
        return parameter.name
    return f"{parameter.name}={parameter.default!r}"


def test_package_has_at_most_ten_top_level_modules():
    assert len(list((ROOT / "btseg").glob("*.py"))) <= 10


def test_top_level_notebooks_are_the_seven_chapters():
    assert sorted(path.stem for path in (ROOT / "nbs").glob("*.ipynb")) == [
        "01_data",
        "02_preprocessing",
        "03_model",
        "04_losses",
        "05_augmentation",
        "06_training",
        "07_evaluation",
    ]


def test_no_submodule_shadows_a_command():
    assert not {module.name for module in pkgutil.iter_modules(btseg.__path__)} & set(dir(btseg))


@pytest.mark.parametrize("command", COMMANDS)
def test_function_keeps_released_parameters(command):
    """New parameters may follow the released ones."""
    released_parameters = RELEASED_INTERFACE["functions"][command]
    signature = inspect.signature(getattr(btseg, command))
    parameters = [format_parameter(parameter) for parameter in signature.parameters.values()]
    named_parameters = [parameter for parameter in released_parameters if parameter != "**"]
    assert parameters[: len(named_parameters)] == named_parameters
    assert ("**" in parameters) == ("**" in released_parameters)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_accepts_released_arguments(command):
    values = {"--uncertainty": [], "--port": ["7860"], "--set": ["seed=1"]}
    released_arguments = RELEASED_INTERFACE["commands"][command]
    argv = [command]
    for name in released_arguments:
        argv += [name, *values.get(name, ["value"])] if name.startswith("--") else ["figshare"]
    parsed_names = set(vars(build_parser().parse_args(argv)))
    assert parsed_names >= {name.removeprefix("--") for name in released_arguments}


@pytest.mark.parametrize("name", RELEASED_INTERFACE["recipes"])
def test_named_recipe_keeps_released_values(name):
    for kind, released_recipe in RELEASED_INTERFACE["recipes"][name].items():
        recipe = make_recipe(name, kind).model_dump(mode="json")
        assert describe_differences(recipe, released_recipe) == []


def test_dir_lists_only_the_public_interface():
    assert [name for name in dir(btseg) if not name.startswith("__")] == sorted(
        ["BtsegError", *COMMANDS, *ADDED_FUNCTIONS]
    )


@pytest.mark.parametrize("command", COMMANDS + ADDED_FUNCTIONS)
def test_help_documents_every_parameter(command):
    function = getattr(btseg, command)
    help_text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    for name in inspect.signature(function).parameters:
        assert f"{name}:" in help_text.partition("Args:")[2]
    assert "Returns:" in help_text


@pytest.mark.parametrize("name", SUBPACKAGES)
def test_lazy_exports_resolve(name):
    package = importlib.import_module(f"btseg.{name}")
    for attribute in dir(package):
        assert hasattr(package, attribute)


def test_importing_packages_imports_no_heavy_library():
    imports = "".join(f"import btseg.{name}\n" for name in SUBPACKAGES)
    result = run_cli("-c", f"{imports}import sys; print(*sys.modules)", program=sys.executable)
    assert not {"keras", "tensorflow", "pandas", "matplotlib", "scipy"} & set(result.stdout.split())


def test_progress_goes_to_stdout_and_warnings_to_stderr_once():
    script = (
        "import logging, btseg.utils.logs as logs; logging.basicConfig(); logger = logs.get_logger('btseg.training');"
        "logger.info('Epoch 1'); logger.warning('a.png: is blank')"
    )
    result = run_cli("-c", script, program=sys.executable)
    assert result.stdout == "Epoch 1\n"
    assert result.stderr == "btseg: warning: a.png: is blank\n"
