"""Runs the code blocks of one page: `python tests/support/doc_pages.py docs/pipeline.md`."""

import doctest
import re
import sys
from pathlib import Path
from types import ModuleType

BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_page(page):
    """Run a page's blocks in order, in one namespace, and count the examples that fail."""
    text = page.read_text(encoding="utf-8")
    module = sys.modules["example"] = ModuleType("example")
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        line = text.count("\n", 0, block.start(2))
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), vars(module))
        else:
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            test.globs = vars(module)  # get_doctest would copy it.
            runner.run(test, clear_globs=False)
    return runner.failures


if __name__ == "__main__":
    sys.exit(1 if run_page(Path(sys.argv[1])) else 0)
