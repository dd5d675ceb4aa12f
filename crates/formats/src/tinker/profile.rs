//! Reading a Tinker profile folder.

use std::fs;
use std::path::{Path, PathBuf};

use profile_agent_core::io::{Column, InputError, Numbers, Row, Table, find_unit_slip, read_json};
use profile_agent_core::job::{Dimension, Layout, ModelSizes};
use profile_agent_core::units::MIB;
use profile_agent_planner::cost::{Block, BlockProfile, BlockSet, BlockShape, Layers};
use serde::Deserialize;
use serde_json::Value;

use crate::bandwidth::read_links;

pub const BLOCKS_FILE: &str = "profiled_data.csv";
pub(super) const FIGURES: [&str; 8] = [
    "forward-compute",
    "backward_compute",
    "input_size",
    "output_size",
    "weights",
    "activations",
    "fwd_reserved",
    "bwd_reserved",
];
/// Stands for every figure of a block that ran out of memory.
pub(super) const OUT_OF_MEMORY: f64 = 1e9;
/// Those that a configuration's name may have.
const CONFIGURED_DIMENSIONS: [Dimension; 5] =
    [Dimension::Tp, Dimension::Sp, Dimension::Ep, Dimension::Cp, Dimension::Mbs];
/// Head, layer, final norm and tail.
const BLOCKS: usize = 4;
const DEFAULT_SEQ_LENGTH: u32 = 4096;
const MAX_CONFIGURATIONS: usize = 4096;

#[derive(Clone, Debug)]
pub struct Folder {
    pub profile: BlockProfile,
    /// The model's name and size, as in `llama2-7b`.
    pub label: String,
    /// The script that was profiled.
    pub script: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Version {
    model_name: Option<String>,
    /// A number where it was typed without its unit.
    model_size: Value,
    pretrain_script_path: Option<PathBuf>,
}

/// Megatron's arguments, of which Tinker saves a varying selection.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelInfo {
    num_layers: Option<u32>,
    seq_length: Option<std::num::NonZeroU32>,
    bf16: Option<bool>,
    params_dtype: Value,
    hidden_size: Option<u32>,
    ffn_hidden_size: Option<u32>,
    num_attention_heads: Option<u32>,
    group_query_attention: Option<bool>,
    num_query_groups: Option<u32>,
    kv_channels: Option<u32>,
    vocab_size: Option<u32>,
    padded_vocab_size: Option<u32>,
    swiglu: Option<bool>,
    untie_embeddings_and_output_weights: Option<bool>,
    use_flash_attn: Option<bool>,
    num_experts: Option<u32>,
    moe_router_topk: Option<u32>,
}

pub fn read_folder(folder: &Path) -> Result<Folder, InputError> {
    let (sets, configured_name) = read_blocks(&folder.join(BLOCKS_FILE))?;
    let version: Version =
        find(folder, "version")?.map_or(Ok(Version::default()), |path| read_json(&path))?;
    let info: ModelInfo =
        find(folder, "model_info")?.map_or(Ok(ModelInfo::default()), |path| read_json(&path))?;
    let label = match (version.model_name, version.model_size) {
        (Some(name), Value::String(size)) => format!("{name}-{size}"),
        (Some(name), Value::Number(size)) => format!("{name}-{size}"),
        (Some(name), _) => name,
        (None, _) => configured_name,
    };
    let bf16 = info.bf16.unwrap_or(!label.to_lowercase().contains("chatglm"));
    let unless_bf16 = if info.params_dtype == "torch.float32" { "fp32" } else { "fp16" };
    let most_ep = sets.iter().map(|set| set.shape.ep()).max().filter(|&ep| ep > 1);
    let model = ModelSizes {
        name: Some(label.clone()),
        // A single layer is that of the cut-down model which Tinker profiles.
        num_layers: info.num_layers.filter(|&layers| layers > 1),
        seq_length: Some(info.seq_length.map_or(DEFAULT_SEQ_LENGTH, Into::into)),
        dtype: Some(if bf16 { "bf16" } else { unless_bf16 }.to_owned()),
        hidden_size: info.hidden_size,
        ffn_hidden_size: info.ffn_hidden_size,
        num_attention_heads: info.num_attention_heads,
        num_query_groups: info.num_query_groups.filter(|_| info.group_query_attention != Some(false)),
        kv_channels: info.kv_channels,
        vocab_size: info.vocab_size.or(info.padded_vocab_size),
        swiglu: info.swiglu,
        untied_embeddings: info.untie_embeddings_and_output_weights,
        flash_attention: info.use_flash_attn,
        num_experts: info.num_experts.filter(|&experts| experts > 0).or(most_ep),
        moe_router_topk: info.moe_router_topk,
        ..ModelSizes::default()
    };
    let script = version.pretrain_script_path.filter(|path| !path.as_os_str().is_empty());
    Ok(Folder { profile: BlockProfile { model, sets, links: read_links(folder)? }, label, script })
}

/// The folder's one `prefix*.json`, in any letter case.
fn find(folder: &Path, prefix: &str) -> Result<Option<PathBuf>, InputError> {
    let entries = fs::read_dir(folder)
        .map_err(|error| InputError::new(folder, format!("cannot read: {}", error.kind())))?;
    let matches = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        name.starts_with(prefix) && name.ends_with(".json")
    };
    let mut paths: Vec<_> = entries.flatten().filter(matches).map(|entry| entry.path()).collect();
    paths.sort();
    for other in paths.iter().skip(1) {
        if read_json::<Value>(other)? != read_json::<Value>(&paths[0])? {
            return Err(InputError::new(
                other,
                format!("differs from {}: keep one of the two", paths[0].display()),
            ));
        }
    }
    Ok(paths.into_iter().next())
}

/// The sets, and the model's name as the first configuration has it.
fn read_blocks(path: &Path) -> Result<(Vec<BlockSet>, String), InputError> {
    let table = Table::read(path, &[["config"].as_slice(), &FIGURES].concat())?;
    let config = table.require("config")?;
    let figures = FIGURES.iter().map(|name| table.require(name)).collect::<Result<Vec<_>, _>>()?;
    let table = table.with_numbers(figures.iter().map(|&column| (column, Numbers::Any)));
    let rows: Vec<_> = table.rows().collect();
    let first = rows.first().ok_or_else(|| InputError::new(path, "there is no row below the header"))?;
    let (name, _) = parse_config(first, config)?;
    if rows.len() > BLOCKS * MAX_CONFIGURATIONS {
        return Err(InputError::new(path, format!("over the limit of {MAX_CONFIGURATIONS} configurations")));
    }
    let mut sets: Vec<BlockSet> = Vec::new();
    for group in rows.chunk_by(|a, b| a.text(config).eq_ignore_ascii_case(b.text(config))) {
        let (_, shape) = parse_config(&group[0], config)?;
        if group.len() % BLOCKS != 0 {
            let (count, label) = (group.len(), group[0].text(config));
            let cause = format!("{label:?} has {count} blocks, not head, layer, final norm and tail");
            return Err(group[0].error_in(config, cause));
        }
        for rows in group.chunks(BLOCKS) {
            let blocks = rows.iter().map(|row| read_block(row, &figures)).collect::<Result<Vec<_>, _>>()?;
            let out_of_memory = blocks.iter().any(|(_, failed)| *failed);
            let [head, layer, norm, tail] = [0, 1, 2, 3].map(|index| blocks[index].0);
            if layer.forward_ns + layer.backward_ns == 0.0 {
                return Err(rows[1].error_in(figures[0], "a layer cannot take no time"));
            }
            // Profiling again appends to the file, so the later rows count.
            sets.retain(|set| set.shape != shape);
            sets.push(BlockSet { shape, head, layers: Layers::alike(layer), norm, tail, out_of_memory });
        }
    }
    check_time_units(&rows, [figures[0], figures[1]])?;
    Ok((sets, name))
}

/// Compares each time with the same block's in the other configurations, and a layer's two passes with each other.
fn check_time_units(rows: &[Row], passes: [Column; 2]) -> Result<(), InputError> {
    const HEAD: usize = 0;
    const LAYER: usize = 1;
    const NORM: usize = 2;
    const TAIL: usize = 3;
    let [forward, backward] = passes;
    let comparable: [(usize, &[Column]); 7] = [
        (HEAD, &[forward]),
        (HEAD, &[backward]),
        (LAYER, &passes),
        (NORM, &[forward]),
        (NORM, &[backward]),
        (TAIL, &[forward]),
        (TAIL, &[backward]),
    ];
    for (block, columns) in comparable {
        let mut times = Vec::new();
        for row in rows.iter().skip(block).step_by(BLOCKS) {
            for &column in columns {
                times.push(((*row, column), row.number(column)?));
            }
        }
        times.retain(|(_, time)| *time < OUT_OF_MEMORY);
        if let Some(slip) = find_unit_slip(times) {
            let (row, column) = slip.odd;
            let reference = format!("the same block takes on line {}", slip.typical.0.line());
            return Err(row.error_in(column, slip.cause(&reference, "microseconds")));
        }
    }
    Ok(())
}

/// The block, and whether it ran out of memory.
fn read_block(row: &Row, columns: &[Column]) -> Result<(Block, bool), InputError> {
    let figures = columns.iter().map(|&column| row.non_negative(column)).collect::<Result<Vec<_>, _>>()?;
    let figure = |index: usize| figures[index].min(OUT_OF_MEMORY);
    let block = Block {
        forward_ns: figure(0) * 1e3,
        backward_ns: figure(1) * 1e3,
        input_bytes: figure(2) * MIB,
        output_bytes: figure(3) * MIB,
        weight_bytes: figure(4) * MIB,
        activation_bytes: figure(5) * MIB,
        forward_reserve_bytes: figure(6) * MIB,
        backward_reserve_bytes: figure(7) * MIB,
    };
    Ok((block, figures.iter().any(|&figure| figure >= OUT_OF_MEMORY)))
}

/// Reads `{model}_{size}_tp1_sp0_ep1_mbs1_algo0` from its end, since the model's name may hold anything.
fn parse_config(row: &Row, column: Column) -> Result<(String, BlockShape), InputError> {
    let mut shape = Layout::default();
    let mut parts: Vec<_> = row.text(column).split('_').collect();
    let mut seen = Vec::new();
    while let Some(part) = parts.last() {
        let (key, value) = part.split_at(part.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(part.len()));
        let key = key.to_ascii_lowercase();
        let dimension = CONFIGURED_DIMENSIONS.into_iter().find(|dimension| dimension.about().key == key);
        if (dimension.is_none() && key != "algo") || seen.contains(&key) {
            break;
        }
        let is_valid = |dimension: Dimension, value: u32| {
            if dimension.about().is_toggle { value <= 1 } else { value >= 1 }
        };
        match (dimension, value.parse::<u32>()) {
            (Some(dimension), Ok(value)) if is_valid(dimension, value) => shape.set(dimension, value),
            (None, Ok(_)) => {}
            // A model without experts has no expert-parallel size.
            (Some(Dimension::Ep), _) if value.is_empty() => {}
            _ => return Err(row.error_in(column, format!("{part:?} is no valid {key}"))),
        }
        seen.push(key);
        parts.pop();
    }
    if row.text(column).is_empty() {
        return Err(row.error_in(column, "empty, but must name a configuration"));
    }
    Ok((parts.join("-"), BlockShape::of(&shape)))
}
