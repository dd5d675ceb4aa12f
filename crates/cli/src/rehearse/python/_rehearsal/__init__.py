"""Makes one process play one rank of a job, with or without a device. It changes none of the job's files."""

from __future__ import annotations

import sys


def install() -> None:
    from . import bytecode

    bytecode.keep_in_cache()
    from . import absent, extensions, fsdp_trainer, host, megatron, mirror, peaks, peers, play, solo

    # The preloaded library waits for a program to start before it installs its Python half. We need that
    # half now, because it watches imports for us.
    sys.audit("cpython.run_rehearsal")
    agent = sys.modules.get("_profile_agent")
    if agent is None:
        play.give_up("libprofile_agent.so did not load into this Python, so nothing would be measured")
    agent.step_listeners.append(play.step_ended)
    play.watch_exit()

    after = agent.when_imported
    after("torch", play.watch_optimizers)
    # torch_npu replaces some of the same functions, and may be imported at any time after torch.
    after("torch", peers.meet_nobody)
    after("torch_npu", peers.meet_nobody)
    after("torch_npu", peaks.survive_npu_resets)
    after("torch.utils.cpp_extension", extensions.lock_builds_safely)
    after("megatron.core.datasets.utils", megatron.skip_dataset_compiler)
    after("megatron.training.global_vars", megatron.settle_arguments)
    after(f"{fsdp_trainer.PACKAGE}.utils.arguments", fsdp_trainer.settle_arguments)
    after(f"{fsdp_trainer.PACKAGE}.data.tokenizer", fsdp_trainer.make_up_tokenizer)
    after(f"{fsdp_trainer.PACKAGE}.data.data_factory", fsdp_trainer.make_up_samples)
    peers.on_meeting.append(megatron.shorten_steps)
    if solo.IS_SOLO:
        after("torch", mirror.answer_collectives)
        after("torch", peaks.survive_cuda_resets)
        return

    absent.stand_in_for_cann()
    after("torch", host.skip_random_weights)
    after("torch_npu", absent.stand_in_for_graph_mode)
    after("mindspeed.op_builder.atb_builder", extensions.stand_in_for_atb)
    after("mindspeed.features_manager.features_manager", absent.stand_in_for_triton)
