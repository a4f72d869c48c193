"""`check` passes every example once our own lines are taken out of it."""

import ast
import sys
from pathlib import Path

import pytest

from lightning_hstats.demo.corpus import load_corpus
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


class WithoutUs(ast.NodeTransformer):
    """Drops our imports, and all that uses a name which comes from them."""

    def __init__(self):
        self.ours = set()

    def uses_us(self, node):
        return any(isinstance(each, ast.Name) and each.id in self.ours for each in ast.walk(node))

    def visit_ImportFrom(self, node):
        if not node.module.startswith("lightning_hstats"):
            return node
        self.ours |= {alias.name for alias in node.names}
        return None

    def visit_keyword(self, node):
        if node.arg == "callbacks":
            node.value.elts = [each for each in node.value.elts if not self.uses_us(each)]
        return node

    def visit_With(self, node):
        for item in [item for item in node.items if self.uses_us(item)]:
            node.items.remove(item)
            self.ours |= {item.optional_vars.id} if item.optional_vars else set()
        self.generic_visit(node)
        return node if node.items else node.body

    def visit_For(self, node):
        if isinstance(node.iter, ast.Tuple):  # of settings, some of them ours
            node.iter.elts = [each for each in node.iter.elts if not self.uses_us(each)]
        return ast.Pass() if self.uses_us(node.iter) else self.generic_visit(node)

    def visit_ClassDef(self, node):
        if any(map(self.uses_us, node.bases)):
            self.ours.add(node.name)
            return None
        return self.generic_visit(node)

    def visit_If(self, node):
        return ast.Pass() if self.uses_us(node.test) else self.generic_visit(node)

    def visit_Assign(self, node):
        if not self.uses_us(self.generic_visit(node)):
            return node
        targets = (each for target in getattr(node, "targets", ()) for each in ast.walk(target))
        self.ours |= {each.id for each in targets if isinstance(each, ast.Name)}
        return ast.Pass()

    visit_Expr = visit_Return = visit_Assign


def cases():
    for path in sorted(EXAMPLES.glob("*.py")):
        yield pytest.param(path.name, marks=pytest.mark.pretrained if "distilgpt2" in path.name else pytest.mark.slow)


@pytest.mark.parametrize("name", list(cases()))
def test_an_example_passes(check, tmp_path, name):
    for path in EXAMPLES.glob("*.py"):
        tree = WithoutUs().visit(ast.parse(path.read_text()))
        (tmp_path / path.name).write_text(ast.unparse(tree))
        assert "import" not in "".join(line for line in ast.unparse(tree).splitlines() if "lightning_hstats" in line)
    (tmp_path / "config.yaml").write_text((EXAMPLES / "lightning_cli.yaml").read_text().partition("  callbacks:")[0])
    (tmp_path / "text.txt").write_text(load_corpus()[0][:60_000])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = {
        "compare_ranks.py": [*torchrun, f"--master-port={free_port()}", name],
        "finetune_distilgpt2.py": [name, "text.txt", "--batch-size=1"],
        "lightning_cli.py": [name, "fit", "--config", "config.yaml"],
    }
    result, printed = check("", "--strict", command=[sys.executable, *arguments.get(name, [name])])
    assert (result["exit_code"], result["problem"], result["found"]) == (0, None, []), printed
    assert (result["steps"], "HStatsWarning" in printed) == (4 if name == "compare_ranks.py" else 30, False)
    assert not list(tmp_path.rglob("*.wandb"))
