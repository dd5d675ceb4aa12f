"""Models and loops as people write them. Each must train to the same bits, and be understood."""

import pytest

from scripts import LOOP, MODEL

BLOCKS = ["embed", "layers.0", "layers.1", "head"]


def calls(rank):
    return {path: (m["calls"], (m["backward_ms"] or {"n": 0})["n"]) for path, m in rank["modules"].items()}


def test_accumulation_keywords_dict_outputs_and_a_loss_module(job):
    rank = job(
        MODEL,
        """
        import dataclasses
        Output = dataclasses.make_dataclass("Output", ["logits"])
        plain, linear = Layer.forward, model.head.forward
        Layer.forward = lambda self, *, hidden: {"hidden": plain(self, hidden), "note": None}
        Model.apply_layer = lambda self, layer, x: layer(hidden=x)["hidden"]
        model.head.forward = lambda x: Output(linear(x))

        def compute_loss(step):
            for _ in range(3):
                tokens = batch()
                loss = nn.CrossEntropyLoss()(model(tokens=tokens).logits.flatten(0, 1), tokens.flatten())
                if _ < 2:
                    loss.backward()
            return loss
        """,
        LOOP,
    ).unchanged_by_agent()
    assert calls(rank) == dict.fromkeys(BLOCKS, (15, 12))
    assert (rank["steps"], rank["micro_batches"], rank["layout"]["mbs"]) == (10, 3, 3)
    assert (rank["loss"]["calls"], rank["loss"]["backward_ms"]["n"]) == (15, 12)


def test_repeats_shared_weights_frozen_layers_and_work_in_place(job):
    rank = job(
        MODEL,
        """
        model.head.weight = model.embed.weight
        model.layers[0].requires_grad_(False)
        model.layers.extend([nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Identity(), model.layers[1]])
        """,
        LOOP,
    ).unchanged_by_agent()
    once = dict.fromkeys(["embed", "layers.0", "layers.2", "layers.3", "head"], (5, 4))
    assert calls(rank) == {**once, "layers.1": (10, 8), "layers.4": (5, 0)}
    each = sum(module["parameter_bytes"] for module in rank["modules"].values())
    assert rank["parameter_bytes"] == each - 32 * 16 * 4


def test_blocks_are_found_below_containers_and_by_glob(job):
    job = job(
        MODEL,
        """
        class Nested(nn.Module):
            def __init__(self):
                super().__init__()
                layers = nn.Sequential(Layer(), Layer())
                parts = dict(wte=nn.Embedding(32, 16), h=layers, ln_f=nn.LayerNorm(16))
                self.body = nn.ModuleDict(parts)
                self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 32))

            def forward(self, tokens):
                return self.head(self.body.ln_f(self.body.h(self.body.wte(tokens))))

        model = Nested()
        compute_loss = lambda step: model.forward(batch()).sum()
        """,
        LOOP,
    )
    job.preloaded()
    kinds = {
        "body.wte": "head",
        "body.h.0": "layer",
        "body.h.1": "layer",
        "body.ln_f": "norm",
        "head": "tail",
    }
    assert {path: module["kind"] for path, module in job.rank()["modules"].items()} == kinds
    assert calls(job.rank()) == dict.fromkeys(kinds, (5, 4))
    job.preloaded(PROFILE_AGENT_MODULES="up, body.h.[1]")
    assert calls(job.rank()) == dict.fromkeys(["body.h.0.up", "body.h.1", "body.h.1.up"], (5, 4))


def test_two_models_with_two_optimizers_take_one_step_an_iteration(job):
    rank = job(
        MODEL,
        """
        critic = nn.Sequential(nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 1))
        second = torch.optim.SGD(critic.parameters(), lr=0.1)

        def after_step(step):
            critic(torch.randn(3, 32)).sum().backward()
            second.step()
        """,
        LOOP,
    ).unchanged_by_agent()
    assert calls(rank) == dict.fromkeys([*BLOCKS, "Sequential.0", "Sequential.1", "Sequential.2"], (5, 4))
    assert rank["steps"] == 10


def test_nested_chained_and_skipped_optimizer_steps_count_once(job):
    rank = job(
        MODEL,
        """
        class Derived(torch.optim.SGD):
            def step(self):
                super().step()

        first = torch.optim.SGD(model.embed.parameters(), lr=0.1)
        second = Derived(model.head.parameters(), lr=0.1)
        first.step()
        scaler = torch.amp.GradScaler("cpu")
        for step in range(12):
            loss = compute_loss(step)
            print(loss.item().hex())
            scaler.scale(loss * (float("inf") if step == 2 else 1)).backward()
            scaler.step(first)
            scaler.step(second) if step == 2 else second.step()
            scaler.update()
            model.zero_grad()
        """,
    ).unchanged_by_agent()
    assert calls(rank) == dict.fromkeys(BLOCKS, (5, 4))
    assert [step["step"] for step in rank["step_records"] if step["skipped"]] == [2]


def test_evaluation_is_in_no_step_and_keeps_its_fast_path(job):
    rank = job(
        MODEL,
        """
        layers = [nn.TransformerEncoderLayer(16, 2, 64, batch_first=True) for _ in range(2)]
        model.layers = nn.ModuleList(layers)
        # As in Megatron's layers, gradients are on around one part whatever the caller has set.
        model.part = nn.Identity()
        Model.apply_layer = lambda self, layer, x: layer(torch.enable_grad()(self.part)(x))

        def after_step(step):
            with torch.no_grad():
                print(model.eval()(batch()).numpy().tobytes().hex())
            model.train()
            time.sleep(0.3)
        """,
        LOOP,
    ).unchanged_by_agent()
    assert calls(rank) == {**dict.fromkeys(BLOCKS, (5, 4)), "part": (10, 0)}
    assert rank["step_ms"]["min"] < 300


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_data_loader_workers_write_nothing(job, start_method):
    job = job(
        MODEL,
        f"""
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 18
            def __getitem__(self, index):
                return nn.Identity()(torch.full((8,), index))

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(Data(), 3, num_workers=1)
            loader.multiprocessing_context = "{start_method}"
            optimizer = torch.optim.Adam(model.parameters())
            for tokens in (tokens for epoch in range(2) for tokens in loader):
                model(tokens).sum().backward()
                optimizer.step()
        """,
    )
    job.preloaded()
    assert len(list(job.out.glob("*.pacap"))) == 1
    assert (job.rank()["steps"], job.rank()["loss"]) == (10, None)


def test_exceptions_copies_pickles_and_scripting_in_mid_window(job):
    rank = job(
        MODEL,
        """
        import io, warnings
        warnings.simplefilter("ignore")

        def after_step(step):
            if step != 1:
                return
            try:
                model(batch() + 100)
            except IndexError as error:
                print(error)
            saved = io.BytesIO()
            torch.save(model, saved)
            print(b"profile_agent" in saved.getvalue())
            for clone in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
                print(module_hooks(clone))
            print(torch.jit.script(model.layers[0]).code)
        """,
        LOOP,
    ).unchanged_by_agent()
    assert calls(rank) == dict.fromkeys(BLOCKS, (5, 4))


@pytest.mark.parametrize(
    ("compiling", "measured"),
    [
        ("model = compile(model)", []),
        ("compute_loss = lambda step, f=compile(lambda tokens: model(tokens).sum()): f(batch())", []),
        ("model.layers = nn.ModuleList(map(compile, model.layers))", BLOCKS),
    ],
)
def test_torch_compile_builds_the_same_graphs(job, compiling, measured):
    rank = job(
        MODEL,
        """
        import warnings
        warnings.filterwarnings("ignore", "", DeprecationWarning)
        warnings.showwarning = lambda message, *_: print(message)
        def backend(graph, inputs):
            print(len(graph.graph.nodes))
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        compile = lambda target: torch.compile(target, backend=backend, fullgraph=True)
        """,
        compiling,
        LOOP,
    ).unchanged_by_agent()
    assert (rank["complete"], rank["steps"]) == (True, 10)
    assert [path for path, count in calls(rank).items() if count == (5, 4)] == measured


def test_hugging_face_trainer(job):
    rank = job(
        """
        import torch, transformers
        transformers.set_seed(0)
        sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
        data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (64, 16))]
        options = transformers.TrainingArguments(
            "trainer", max_steps=11, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            use_cpu=True,
            eval_strategy="steps", eval_steps=2, save_strategy="no", report_to=[], disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, options, train_dataset=data, eval_dataset=data[:4])
        trainer.remove_callback(transformers.PrinterCallback)
        print(trainer.train().training_loss.hex())
        """
    ).unchanged_by_agent()
    blocks = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    assert calls(rank) == {**dict.fromkeys(blocks, (10, 8)), "model.rotary_emb": (10, 0)}
    assert (rank["layout"]["mbs"], rank["micro_batches"], rank["model"]["hidden_size"]) == (2, 2, 32)
