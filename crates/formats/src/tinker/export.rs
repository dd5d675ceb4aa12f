//! Captured runs as a Tinker profile folder.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use profile_agent_core::job::ModelSizes;
use profile_agent_core::profile::{Run, Summary};
use profile_agent_core::units::MIB;
use profile_agent_planner::cost::{
    Bandwidths, Block, BlockProfile, BlockSet, BlockShape, Links, block_profile,
};
use serde_json::{Value, json};

use super::profile::{BLOCKS_FILE, FIGURES, OUT_OF_MEMORY};
use super::results::file_name_part;
use crate::folder::Export;
use crate::link_tables::link_files;

const VERSION: &str = "TinkerProfiler-1.3.0";
const BLOCK_NAMES: [&str; 4] = ["embedding", "transformer_block", "final_norm", "post_process"];

/// What Tinker calls the model. Each left out comes from the captures.
#[derive(Clone, Debug, Default)]
pub struct ModelLabel {
    pub name: Option<String>,
    pub size: Option<String>,
}

/// `runs` are oldest first and of one model. Each shape among them becomes one configuration.
pub fn export(runs: &[Run], links: &Links, label: &ModelLabel) -> Result<Export> {
    let BlockProfile { model, mut sets, .. } = block_profile(runs);
    let mut warnings = Vec::new();
    let failed = account_for_runs(runs, &sets, &mut warnings);
    sets.retain(|set| set.shape.cp() == 1);
    ensure!(
        !sets.is_empty(),
        "no run has what a Tinker profile needs: an embedding, layers and an output layer, from the first and the last \
         stage{}",
        warnings.iter().map(|warning| format!("\n{warning}")).collect::<String>()
    );
    let name = label.name.as_deref().or(model.name.as_deref()).unwrap_or_default();
    // A spreadsheet would take a leading `+` for a formula.
    let name = file_name_part(name.trim_start_matches(|c: char| !c.is_alphanumeric()));
    let size = label.size.as_deref().map_or_else(|| size_label(&model, &sets[0]), file_name_part);

    let mut groups: Vec<_> = sets.iter().map(|set| (set.shape, blocks(set, &model).map(figures))).collect();
    groups.extend(failed.into_iter().map(|shape| (shape, [[OUT_OF_MEMORY; 8]; 4])));
    groups.sort_by_key(|(shape, _)| *shape);
    let rows = |(shape, blocks): &(BlockShape, [[f64; 8]; 4])| {
        let (tp, sp, ep, mbs) = (shape.tp(), shape.sp(), shape.ep(), shape.mbs());
        let config = format!("{name}_{size}_tp{tp}_sp{}_ep{ep}_mbs{mbs}_algo0", u8::from(sp));
        let row = |(block, figures): (&&str, &[f64; 8])| format!("{config},{block},{}\n", numbers(*figures));
        BLOCK_NAMES.iter().zip(blocks).map(row).collect::<String>()
    };
    let table = groups.iter().map(rows).collect::<Vec<_>>().join("\n");
    let version = json!({"version_profiler": VERSION, "model_name": name, "model_size": size, "pretrain_script_path": null});
    let info_name =
        model.seq_length.map_or("model_info.json".into(), |length| format!("model_info_seq{length}.json"));
    let mut files = vec![
        (BLOCKS_FILE.to_owned(), format!("config,block_name,{}\n{table}", FIGURES.join(","))),
        (format!("VERSION_{VERSION}.json"), format!("{version:#}\n")),
        (info_name, format!("{:#}\n", model_info(&model))),
    ];
    files.extend(link_files(links));
    warnings.extend(gaps(&model, &sets, links));

    let started = runs.last().map_or(0, Run::started_unix_ns);
    let task = jiff::Timestamp::from_nanosecond(started.into())?.strftime("%y%m%d-%H%M%S");
    Ok(Export { folder: format!("profiled-data-{name}-{size}-{task}"), files, warnings })
}

/// [`export`] with every time written as 0, since the format has no way to leave one out.
pub fn export_memory(mut runs: Vec<Run>, links: &Links, label: &ModelLabel) -> Result<Export> {
    for module in runs.iter_mut().flat_map(|run| &mut run.ranks).flat_map(|rank| &mut rank.modules) {
        for pass in [&mut module.forward, &mut module.backward] {
            pass.ns = Summary::of([0.0]).filter(|_| pass.calls > 0);
        }
    }
    let mut folder = export(&runs, links, label)?;
    folder.warnings.push("every time is written as 0: use the folder for memory, and never for speed".into());
    Ok(folder)
}

/// Warns of each run that gives no configuration. Returns the shapes that only ever ran out of memory.
fn account_for_runs(runs: &[Run], sets: &[BlockSet], warnings: &mut Vec<String>) -> BTreeSet<BlockShape> {
    let mut failed = BTreeSet::new();
    for run in runs {
        let (layout, id) = (run.layout(), &run.id);
        let shape = BlockShape::of(&layout);
        let cause = if layout.cp > 1 {
            "Tinker has no context parallelism"
        } else if layout.known_mbs().is_none() {
            "its micro-batch size is unknown"
        } else if layout.recompute.is_selective() {
            "Tinker has no selective recompute"
        } else if sets.iter().any(|set| set.shape == shape) {
            let lacks_memory =
                run.representative_rank().blocks().any(|block| block.forward.peak_bytes.is_none());
            warnings.extend(
                lacks_memory.then(|| format!("run {id} lacks some memory figures, which are written as 0")),
            );
            continue;
        } else if run.out_of_memory().is_some() {
            warnings.push(format!("run {id} ran out of memory, so {shape} is marked as never fitting"));
            failed.insert(shape);
            continue;
        } else {
            "its embedding, layers or output layer were not measured"
        };
        warnings.push(format!("run {id} is left out: {cause}"));
    }
    failed
}

fn gaps(model: &ModelSizes, sets: &[BlockSet], links: &Links) -> impl Iterator<Item = String> {
    // For a transfer below 1 MiB, Tinker counts columns from the end.
    let overruns = |measured: &Bandwidths| {
        let sizes = sets.iter().flat_map(|set| [set.head.input_bytes, set.layers.get(0).output_bytes]);
        sizes
            .map(|bytes| (bytes / MIB).log2().trunc())
            .any(|column| column.is_finite() && -column > measured.points().len() as f64)
    };
    [
        (
            links.within_node.iter().chain(&links.between_nodes).any(overruns),
            "Tinker itself fails on tensors this small with so few bandwidths: measure with a larger --max-size",
        ),
        (model.dtype.as_deref() == Some("fp32"), "the weights are fp32, and Tinker itself sizes the optimizer as for fp16"),
(model.seq_length.is_none(), "seq_length is unknown, so Tinker will take 4096"),
        (model.num_layers.is_none_or(|layers| layers == 1), "num_layers is unknown or 1, so Tinker will need the script"),
        (sets.iter().any(|set| !set.layers.are_alike()), "the layers differ, and Tinker has one layer block: it holds their mean"),
        (sets.iter().any(|set| set.norm == Block::default()), "no final norm was measured, so its row holds zeros"),
        (
            links.within_node.is_none() && links.between_nodes.is_none(),
            "no bandwidths were measured, so there are no p2p_*.csv files. Tinker needs them: name a folder that \
             `profile-agent bandwidth` wrote beside the captures",
        ),
    ]
    .into_iter()
    .filter(|(applies, _)| *applies)
    .map(|(_, warning)| warning.to_owned())
}

fn blocks(set: &BlockSet, model: &ModelSizes) -> [Block; 4] {
    let count = model.num_layers.unwrap_or(1).max(1);
    let add = |sum: Block, (layers, block): (f64, &Block)| {
        sum.zip(block, |a, b| a + b * (layers / f64::from(count)))
    };
    // The loss is never sent, and Tinker's bandwidth look-up fails on a size as small as its.
    let tail = Block { output_bytes: 0.0, ..set.tail };
    [set.head, set.layers.within(0..count).fold(Block::default(), add), set.norm, tail]
}

/// In the order of [`FIGURES`]: µs and MiB.
fn figures(block: Block) -> [f64; 8] {
    [
        block.forward_ns / 1e3,
        block.backward_ns / 1e3,
        block.input_bytes / MIB,
        block.output_bytes / MIB,
        block.weight_bytes / MIB,
        block.activation_bytes / MIB,
        block.forward_reserve_bytes / MIB,
        block.backward_reserve_bytes / MIB,
    ]
}

/// Every digit is kept, so that a search on the folder equals one on the captures.
fn numbers(values: impl IntoIterator<Item = f64>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

/// The parameters in billions or millions, roughly: sharded experts count as one device holds them.
fn size_label(model: &ModelSizes, set: &BlockSet) -> String {
    let [head, layer, norm, tail] = blocks(set, model).map(|block| block.weight_bytes);
    let bytes =
        (head + layer * f64::from(model.num_layers.unwrap_or(1)) + norm + tail) * f64::from(set.shape.tp());
    match bytes / if model.dtype.as_deref() == Some("fp32") { 4.0 } else { 2.0 } {
        parameters if parameters >= 1e9 => format!("{:.0}b", parameters / 1e9),
        parameters => format!("{:.0}m", (parameters / 1e6).ceil()),
    }
}

/// Megatron's names for the sizes that are known. Tinker would take a null for a value.
fn model_info(model: &ModelSizes) -> Value {
    let dtype = model.dtype.as_deref();
    let mut info = json!({
        "num_layers": model.num_layers,
        "seq_length": model.seq_length,
        "bf16": dtype.is_none_or(|dtype| dtype == "bf16"),
        "fp16": dtype == Some("fp16"),
        "params_dtype": (dtype == Some("fp32")).then_some("torch.float32"),
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_query_groups,
        "kv_channels": model.kv_channels,
        "vocab_size": model.vocab_size,
        "swiglu": model.swiglu,
        "untie_embeddings_and_output_weights": model.untied_embeddings,
        "use_flash_attn": model.flash_attention,
        "num_experts": model.num_experts,
        "moe_router_topk": model.moe_router_topk,
    });
    if let Some(sizes) = info.as_object_mut() {
        sizes.retain(|_, value| !value.is_null());
    }
    info
}
