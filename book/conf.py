"""Sphinx's settings. `make_book.py` gathers the pages."""

project = html_title = "minipaged"
extensions = ["myst_nb", "sphinx_copybutton"]
nitpicky = True

nb_execution_mode = "off"  # the notebooks are committed with their outputs
nb_merge_streams = True
myst_heading_anchors = 4  # so that links to headings work as they do on GitHub
exclude_patterns = ["workbook"]  # downloads, not pages

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["book.css"]
html_js_files = ["book.js"]
html_show_copyright = False
html_show_sourcelink = html_copy_source = False
html_use_index = False  # the glossary is the index
html_theme_options: dict[str, list[str]] = {"top_of_page_buttons": []}
copybutton_selector = ":not(.output) > div.highlight pre"
