"""Compiles each kernel for two cards, and prints its registers and stack. Run it without TRITON_INTERPRET."""

import itertools
import json
import re
import subprocess
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from lightning_hstats.functional.histogram import COLUMNS, Tally
from lightning_hstats.functional.layout import NextTokens, Rows
from lightning_hstats.kernels import triton_path
from lightning_hstats.kernels.pairs import Boundaries

built = {}


def build(kernel, _programs, *arguments, **constants):
    # As a launch does: a 1 becomes a constant, and what is a multiple of 16 is marked as such.
    free = {
        name: value
        for name, value in zip(kernel.arg_names, arguments, strict=False)
        if name not in kernel.do_not_specialize
    }
    numbers = {name: value.data_ptr() if torch.is_tensor(value) else value for name, value in free.items()}
    constants |= {name: 1 for name, value in numbers.items() if value == 1}
    marks = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name, n in numbers.items() if n % 16 == 0}
    types = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False)) | dict.fromkeys(
        constants, "constexpr"
    )
    source = ASTSource(kernel, types, constants, marks)
    for card in (80, 90):
        with tempfile.NamedTemporaryFile() as file:
            file.write(triton.compile(source, target=GPUTarget("cuda", card, 32)).asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        flags = [flag for flag, value in constants.items() if value is True]
        name = f"{kernel.__name__} {arguments[0].dtype} sm_{card} {flags}"
        built[name] = [int(re.search(f"{field}:(\\d+)", usage)[1]) for field in ("REG", "STACK")]


if __name__ == "__main__":
    ids = torch.zeros(2, 5, dtype=torch.long)
    boundaries = Boundaries(ids, ids.bool(), ids, torch.zeros(3, dtype=torch.bool))
    with patch.object(triton_path, "launch", build):
        for dtype, given in itertools.product((torch.bfloat16, torch.float16, torch.float32), (boundaries, None)):
            triton_path.TritonMeter(given).add(torch.zeros(2, 5, 4096, dtype=dtype))
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            triton_path.token_losses(torch.zeros(2, 5, 50_257, dtype=dtype), ids)
        triton_path.TritonMeter(None).add(torch.zeros(2, 5, 4096, dtype=torch.float64))
        labels = NextTokens(ids, torch.tensor(True))
        for restarts, end_id, given in itertools.product((None, ids.bool()), (None, 1), (None, labels)):
            triton_path.lay_out(Rows(ids, ids.bool(), restarts, end_id), given)
        tally = Tally(ids.new_zeros(2, COLUMNS), *torch.zeros(2, 2, dtype=torch.float64))
        for dtype, mask in itertools.product((torch.float32, torch.float64), (None, ids[0].bool())):
            triton_path.count(ids.to(dtype), mask, tally)
    print(json.dumps(built))
