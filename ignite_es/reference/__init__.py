"""The reference models: ordinary tasks, each with option presets."""

from importlib import import_module

from ignite_es.reference.recipe import Recipe

TASK_NAMES = ("digits", "mnist", "cifar10", "cora")
PRESETS = ("tuned", "classic")


def get_recipe(name: str, preset: str = "tuned") -> Recipe:
    return import_module(f"{__name__}.{name}").RECIPES[preset]
