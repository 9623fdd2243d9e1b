"""The site's settings, for Sphinx."""

from dataclasses import fields

from ignite_es.training.options import Options

project = html_title = "ignite_es"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"
nitpicky = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_param = False
napoleon_custom_sections = [("Fields", "params_style")]


def add_options(app, what, name, documented, options, lines):
    """Their help is written once, for the flags."""
    if documented is Options:
        lines += ["", *(f":{each.name}: {each.metadata['help']}" for each in fields(Options))]


def setup(app):
    app.connect("autodoc-process-docstring", add_options)
