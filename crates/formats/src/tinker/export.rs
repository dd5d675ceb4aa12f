//! Captured runs as a Tinker profile folder.

use std::collections::BTreeSet;
use std::path::PathBuf;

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

/// What a folder says of the model. Each left out comes from the captures.
#[derive(Clone, Debug, Default)]
pub struct ModelLabel {
    pub name: Option<String>,
    pub size: Option<String>,
    /// The whole model's, where the captures are of a cut-down one.
    pub num_layers: Option<u32>,
    /// The script that was profiled.
    pub script: Option<PathBuf>,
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

    let table = blocks_table(&format!("{name}_{size}"), &sets, failed, &model);
    let version = json!({
        "version_profiler": VERSION,
        "model_name": name,
        "model_size": size,
        "pretrain_script_path": label.script.as_ref().map(|path| path.to_string_lossy()),
    });
    let whole_model = ModelSizes { num_layers: label.num_layers.or(model.num_layers), ..model.clone() };
    let info_name =
        model.seq_length.map_or("model_info.json".into(), |length| format!("model_info_seq{length}.json"));
    let mut files = vec![
        (BLOCKS_FILE.to_owned(), table),
        (format!("VERSION_{VERSION}.json"), format!("{version:#}\n")),
        (info_name, format!("{:#}\n", model_info(&whole_model))),
    ];
    files.extend(link_files(links));
    warnings.extend(gaps(&whole_model, &sets, links));

    let started = runs.last().map_or(0, Run::started_unix_ns);
    let task = jiff::Timestamp::from_nanosecond(started.into())?.strftime("%y%m%d-%H%M%S");
    Ok(Export { folder: format!("profiled-data-{name}-{size}-{task}"), files, warnings })
}

/// Four rows for each configuration, and a blank line between configurations.
fn blocks_table(
    model_name: &str,
    sets: &[BlockSet],
    failed: BTreeSet<BlockShape>,
    model: &ModelSizes,
) -> String {
    let mut configurations: Vec<_> =
        sets.iter().map(|set| (set.shape, blocks(set, model).map(figures))).collect();
    configurations
        .extend(failed.into_iter().map(|shape| (shape, [[OUT_OF_MEMORY; FIGURES.len()]; BLOCK_NAMES.len()])));
    configurations.sort_by_key(|(shape, _)| *shape);
    let mut groups = Vec::new();
    for (shape, blocks) in configurations {
        let (tp, sp, ep, mbs) = (shape.tp(), u8::from(shape.sp()), shape.ep(), shape.mbs());
        let mut rows = String::new();
        for (block, figures) in BLOCK_NAMES.iter().zip(blocks) {
            rows +=
                &format!("{model_name}_tp{tp}_sp{sp}_ep{ep}_mbs{mbs}_algo0,{block},{}\n", numbers(figures));
        }
        groups.push(rows);
    }
    format!("config,block_name,{}\n{}", FIGURES.join(","), groups.join("\n"))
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

/// What Tinker will miss in the folder, or get wrong.
fn gaps(model: &ModelSizes, sets: &[BlockSet], links: &Links) -> Vec<String> {
    let measured_links: Vec<&Bandwidths> = links.within_node.iter().chain(&links.between_nodes).collect();
    let mut warnings = Vec::new();
    if measured_links.iter().any(|link| has_too_few_columns(link, sets)) {
        warnings.push(
            "Tinker itself fails on tensors this small with so few bandwidths: measure with a larger --max-size",
        );
    }
    if model.dtype.as_deref() == Some("fp32") {
        warnings.push("the weights are fp32, and Tinker itself sizes the optimizer as for fp16");
    }
    if model.seq_length.is_none() {
        warnings.push("seq_length is unknown, so Tinker will take 4096");
    }
    if model.num_layers.is_none_or(|layers| layers == 1) {
        warnings.push("num_layers is unknown or 1, so Tinker will need the script");
    }
    if sets.iter().any(|set| !set.layers.are_alike()) {
        warnings.push("the layers differ, and Tinker has one layer block: it holds their mean");
    }
    if sets.iter().any(|set| set.norm == Block::default()) {
        warnings.push("no final norm was measured, so its row holds zeros");
    }
    if measured_links.is_empty() {
        warnings.push(
            "no bandwidths were measured, so there are no p2p_*.csv files. Tinker needs them: name a folder that \
             `profile-agent bandwidth` wrote beside the captures",
        );
    }
    warnings.into_iter().map(str::to_owned).collect()
}

/// Tinker's column for a transfer is the logarithm of its MiB. Below 1 MiB that counts from the table's end.
fn has_too_few_columns(link: &Bandwidths, sets: &[BlockSet]) -> bool {
    let mut transfers = sets.iter().flat_map(|set| [set.head.input_bytes, set.layers.get(0).output_bytes]);
    transfers.any(|bytes| {
        let column = (bytes / MIB).log2().trunc();
        column.is_finite() && -column > link.points().len() as f64
    })
}

/// Head, the mean layer, norm and tail.
fn blocks(set: &BlockSet, model: &ModelSizes) -> [Block; 4] {
    let count = model.num_layers.unwrap_or(1).max(1);
    let mut mean_layer = Block::default();
    for (layers, block) in set.layers.within(0..count) {
        let share = layers / f64::from(count);
        mean_layer = mean_layer.zip(block, |sum, figure| sum + figure * share);
    }
    // The loss is never sent, and Tinker's bandwidth look-up fails on a size as small as its.
    let tail = Block { output_bytes: 0.0, ..set.tail };
    [set.head, mean_layer, set.norm, tail]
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
    let bytes_per_parameter = if model.dtype.as_deref() == Some("fp32") { 4.0 } else { 2.0 };
    let parameters = bytes / bytes_per_parameter;
    if parameters >= 1e9 {
        format!("{:.0}b", parameters / 1e9)
    } else {
        format!("{:.0}m", (parameters / 1e6).ceil())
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
