//! The cost models and searches, against slower ways to the same answers.

mod advice;
mod calibration;
mod cut_down;
mod schedule;
mod search;
mod split;
mod switches;
mod timing;

use profile_agent_core::job::{Arguments, Cluster, ModelSizes, Workload};
use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A plain GPT.
fn gpt(layers: u32, devices: u32, global_batch_size: u32) -> Workload {
    let model = ModelSizes {
        num_layers: Some(layers),
        hidden_size: Some(2048),
        ffn_hidden_size: Some(8192),
        num_attention_heads: Some(16),
        vocab_size: Some(32768),
        seq_length: Some(2048),
        swiglu: Some(false),
        flash_attention: Some(false),
        ..ModelSizes::default()
    };
    let cluster = Cluster { devices, devices_per_node: 8 };
    Workload { model, cluster, global_batch_size, arguments: Arguments::default() }
}
