"""Sphinx's settings. Its source folder is the checkout, so that the pages' links work in both."""

import os

project = "Muster"
extensions = ["breathe", "myst_parser", "sphinx_external_toc"]
include_patterns = ["*.md", "docs/*.md", "docs/site/*.rst"]
external_toc_path = "docs/site/contents.yml"
html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
myst_heading_anchors = 3
breathe_projects = {project: f"{os.environ['MUSTER_DOXYGEN_DIR']}/xml"}
breathe_default_project = project
breathe_default_members = ("members", "undoc-members")
breathe_domain_by_file_pattern = {"*c_api.h": "c"}
