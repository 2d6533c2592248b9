"""On random module trees, Muster's maps fit, and are at least as good as Accelerate's."""

import json
import random
from collections import Counter, defaultdict
from unittest.mock import patch

import pytest
import torch
from accelerate.utils import (
    compute_module_sizes,
    find_tied_parameters,
    get_balanced_memory,
    infer_auto_device_map,
)
from jobs import BIN, run

PROBE = BIN.parent / "tests/bin/placement-probe"
CASES = 1000
CLASSES = [type(name, (torch.nn.Module,), {}) for name in ("Block", "Stage", "Part")]
# Some end as others do, which confuses Accelerate's search for ties.
NAMES = ["0", "1", "2", "10", "11", "proj", "out_proj", "norm", "mlp"]


def place_name(device):
    return f"cuda:{device}" if isinstance(device, int) else device


def dtype_name(dtype):
    return dtype and str(dtype).removeprefix("torch.")


class Case:
    def __init__(self, seed, choice):
        self.seed, self.choice, self.random = seed, choice, random.Random(f"{choice} {seed}")
        pick = self.random.choice
        self.tie_rate, self.buffer_rate = pick([0, 0.02, 0.1]), pick([0, 0.05, 0.3])
        self.buffer_dtypes = [torch.float32, torch.int64, *pick([[], [], [], [torch.bool]])]
        self.tensors, self.leaves = [], []
        self.model = self.make_module(0)
        present = sorted({type(module).__name__ for module in self.model.modules()})
        self.no_split = [name for name in present if self.random.random() < 0.2]
        self.dtype = pick([None, None, torch.float16])
        self.offload_buffers = pick([False, True])
        total = sum(map(self.bytes_of, self.tensors))
        places = [*range(pick([0, 1, 2, 2, 3, 4])), "cpu"]
        # Multiples of 8 often fit exactly.
        self.budgets = {
            place: 8 + 8 * int(total * self.random.uniform(pick([0, 0.3, 0.3]), 1.1) / 8)
            for place in places
        }

    def make_tensor(self, dtype):
        count = 8 * self.random.randint(1, self.random.choice([2, 8, 8, 30]))
        self.tensors.append(torch.empty(count, dtype=dtype, device="meta"))
        return self.tensors[-1]

    def make_parameter(self):
        earlier = [tensor for tensor in self.tensors if isinstance(tensor, torch.nn.Parameter)]
        if earlier and self.random.random() < self.tie_rate:
            return self.random.choice(earlier)
        dtype = self.random.choice([torch.float32, torch.float32, torch.float16])
        self.tensors[-1] = torch.nn.Parameter(self.make_tensor(dtype))
        return self.tensors[-1]

    def make_module(self, depth):
        chance, pick = self.random.random, self.random.choice
        is_leaf = chance() < depth / 3
        if is_leaf and self.leaves and chance() < self.tie_rate / 4:
            return pick(self.leaves)
        module = pick(CLASSES)()
        for name in ["weight", "bias"][: pick([0, 1, 2, 2] if is_leaf else [0, 0, 0, 1])]:
            module.register_parameter(name, self.make_parameter())
        if chance() < self.buffer_rate:
            module.register_buffer("table", self.make_tensor(pick(self.buffer_dtypes)))
        for name in (
            [] if is_leaf else self.random.sample(NAMES, self.random.randint(1 if depth else 2, 5))
        ):
            module.add_module(name, self.make_module(depth + 1))
        if is_leaf and list(module.parameters()):
            self.leaves.append(module)
        return module

    def bytes_of(self, tensor):
        is_cast = self.dtype and tensor.is_floating_point()
        return tensor.numel() * (self.dtype if is_cast else tensor.dtype).itemsize

    def request(self):
        index = {id(tensor): i for i, tensor in enumerate(self.tensors)}

        def tree(module):
            return {
                "class": type(module).__name__,
                "parameters": [(k, index[id(v)]) for k, v in module._parameters.items()],
                "buffers": [(k, index[id(v)]) for k, v in module._buffers.items()],
                "children": [(k, tree(v)) for k, v in module._modules.items()],
            }

        return {
            "tensors": [(tensor.numel(), dtype_name(tensor.dtype)) for tensor in self.tensors],
            "model": tree(self.model),
            "max_memory": self.budgets,
            "no_split": self.no_split,
            "dtype": dtype_name(self.dtype),
            "offload_buffers": self.offload_buffers,
            "choice": self.choice,
        }

    def balanced_memory(self):
        low_zero = self.choice == "balanced_low_0"
        # With no GPU at hand, PyTorch will not say that device 0 is one.
        with patch("torch.device", lambda place, make=torch.device: make(place_name(place))):
            return get_balanced_memory(
                self.model, dict(self.budgets), self.no_split, self.dtype, low_zero=low_zero
            )

    def map_of_accelerate(self):
        budgets = dict(self.budgets) if self.choice == "sequential" else self.balanced_memory()
        # Accelerate takes ties in the order of a set of strings, which changes from run to run.
        ties = sorted(find_tied_parameters(self.model))
        try:
            with patch("accelerate.utils.modeling.find_tied_parameters", lambda _: ties):
                found = infer_auto_device_map(
                    self.model, budgets, self.no_split, self.dtype, offload_buffers=True
                )
        except IndexError:  # It has lost track of a tied parameter.
            return None
        return {key: place_name(device) for key, device in found.items()}

    def uses(self, module, path="", layer=None):
        """Each name of each tensor, with the layer that it is fetched with."""
        if path and (not module._modules or type(module).__name__ in self.no_split):
            layer = layer or path
        prefix = path and f"{path}."
        for name, tensor in (module._parameters | module._buffers).items():
            yield prefix + name, tensor, layer or prefix + name
        for name, child in module._modules.items():
            yield from self.uses(child, prefix + name, layer)

    def place_of(self, name, device_map):
        keys = [key for key in device_map if not key or f"{name}.".startswith(f"{key}.")]
        return device_map[max(keys, key=len)] if keys else None

    def cost_of(self, device_map):
        """The bytes that a pass fetches for want of a GPU, and those that come from the disk."""
        best = {}
        for name, tensor, _ in self.uses(self.model):
            place = self.place_of(name, device_map)
            level = {"cpu": 1, "disk": 2}.get(place, 0)
            best[tensor] = min(best.get(tensor, level), level)
        return [sum(self.bytes_of(t) for t in best if best[t] >= level) for level in (1, 2)]

    def fault_in(self, device_map):
        if device_map is None:
            return "raises"
        main = min((p for p in device_map.values() if p.startswith("cuda")), default="cpu")
        kept, fetched = defaultdict(set), defaultdict(set)
        for name, tensor, layer in self.uses(self.model):
            place = self.place_of(name, device_map)
            if place is None:
                return "incomplete"
            if place in ("cpu", "disk") and place != main:
                if self.offload_buffers or isinstance(tensor, torch.nn.Parameter):
                    fetched[layer].add((tensor, place))
                else:
                    place = main
            kept[place].add(tensor)

        def size(tensors):
            return sum(map(self.bytes_of, tensors))

        def room(*places):
            layers = ({t for t, place in uses if place in places} for uses in fetched.values())
            return max((size(layer - kept[main]) for layer in layers), default=0)

        rooms = {"cpu": room("disk")} | {main: room("cpu", "disk")}
        for device, budget in self.budgets.items():
            if size(kept[place_name(device)]) + rooms.get(place_name(device), 0) > budget:
                return "over budget"
        return None


@pytest.mark.parametrize("choice", ["sequential", "balanced", "balanced_low_0"])
def test_random_trees(tmp_path, caplog, choice):
    caplog.set_level("ERROR", "accelerate")  # It warns of each GPU that is not there.
    cases = [Case(seed, choice) for seed in range(CASES)]
    (tmp_path / "cases").write_text("".join(json.dumps(case.request()) + "\n" for case in cases))
    results = map(json.loads, run(PROBE, "plan", tmp_path / "cases").splitlines())
    seen = Counter()
    for case, ours in zip(cases, results, strict=True):
        assert sorted(map(sorted, ours["ties"])) == sorted(find_tied_parameters(case.model))
        # Accelerate counts a bool as one bit.
        if torch.bool not in case.buffer_dtypes:
            sizes = {path: size for path, size in ours["sizes"].items() if size}
            assert sizes == compute_module_sizes(case.model, case.dtype), case.seed

        theirs = case.map_of_accelerate()
        fault = case.fault_in(theirs)
        if fault is None:
            assert "map" in ours, (case.seed, ours["refusal"])
            assert case.fault_in(ours["map"]) is None, case.seed
            our_cost, their_cost = case.cost_of(ours["map"]), case.cost_of(theirs)
            # Accelerate may part two layers that share a weight. Muster keeps them together.
            if any(len({case.place_of(name, theirs) for name in tie}) > 1 for tie in ours["ties"]):
                seen["ties parted"] += 1
                continue
            assert our_cost <= their_cost, case.seed
            seen["as good" if our_cost == their_cost else "better"] += 1
        elif "map" in ours:
            assert case.fault_in(ours["map"]) is None, case.seed
            seen[f"{fault}, mended"] += 1
        else:
            assert "no device map fits" in ours["refusal"]
            seen[f"{fault}, refused"] += 1
    print(sorted(seen.items()))
    assert seen["as good"] + seen["better"] > CASES / 3
    assert all(seen[f"{fault}, mended"] for fault in ("raises", "incomplete", "over budget"))
