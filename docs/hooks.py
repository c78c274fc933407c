"""A MkDocs hook. In a table's code GitHub needs a bar to be escaped, and Python-Markdown would show the backslash."""


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("\\|", "|")
