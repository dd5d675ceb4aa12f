//! Tables of layouts and of measured runs. `docs/planning.md` lists their columns.

use std::collections::HashMap;
use std::path::Path;

use profile_agent_core::io::{Column, InputError, Numbers, Row, Table};
use profile_agent_core::job::{Cluster, Dimension, Layout, ModelSizes, Recompute, Workload};
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost::MeasuredRun;

use crate::run_units::{check_memory, check_times};

const MAX_ROWS: usize = 100_000;
const REQUIRED_OF_JOB: [&str; 12] = [
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "vocab_size",
    "seq_length",
    "swiglu",
    "untied_embeddings",
    "flash_attention",
    "devices",
    "devices_per_node",
    "global_batch_size",
];
/// Every other dimension has a column too, which may be absent.
const REQUIRED_DIMENSIONS: [Dimension; 7] = [
    Dimension::Tp,
    Dimension::Sp,
    Dimension::Pp,
    Dimension::Dp,
    Dimension::Mbs,
    Dimension::DistOpt,
    Dimension::Recompute,
];
const OPTIONAL_WHOLE_NUMBERS: [&str; 11] = [
    "recompute_layers",
    "num_query_groups",
    "kv_channels",
    "dropout",
    "num_experts",
    "moe_router_topk",
    "moe_ffn_hidden_size",
    "moe_shared_ffn_hidden_size",
    "q_lora_rank",
    "kv_lora_rank",
    "mtp_num_layers",
];
const OPTIONAL_TEXTS: [&str; 4] = ["model", "num_layer_list", "dtype", "flags"];
const STEP_TIME: &str = "step_ms";
const RESERVED: &str = "first_stage_reserved_mib";
const LIMIT: &str = "memory_limit_mib";
const OUT_OF_MEMORY: &str = "oom";

/// Measurements that the table may have are ignored.
pub fn read_layouts(path: &Path) -> Result<Vec<(Workload, Layout)>, InputError> {
    let (table, columns) = open(path, &[], &[])?;
    table.rows().map(|row| Cells { row, columns: &columns }.job()).collect()
}

pub fn read_runs(path: &Path) -> Result<Vec<MeasuredRun>, InputError> {
    let (table, columns) = open(path, &[STEP_TIME], &[RESERVED, LIMIT, OUT_OF_MEMORY])?;
    let mut runs = Vec::new();
    for row in table.rows() {
        runs.push((row, Cells { row, columns: &columns }.run()?));
    }
    check_times(&runs, table.require(STEP_TIME)?)?;
    if let Some(column) = table.column(RESERVED)? {
        check_memory(&runs, column, |run| run.stage_memory_bytes.first().map(|(_, bytes)| *bytes))?;
    }
    if let Some(column) = table.column(LIMIT)? {
        check_memory(&runs, column, |run| run.limit_bytes)?;
    }
    Ok(runs.into_iter().map(|(_, run)| run).collect())
}

/// The columns that a table has, by the name that the manual gives them.
type Columns = HashMap<String, Column>;

fn column_name(dimension: Dimension) -> String {
    dimension.about().option.replace('-', "_")
}

fn open(
    path: &Path,
    required_figures: &[&str],
    optional_figures: &[&str],
) -> Result<(Table, Columns), InputError> {
    let dimension_names = REQUIRED_DIMENSIONS.map(column_name);
    let mut required = REQUIRED_OF_JOB.to_vec();
    required.extend(dimension_names.iter().map(String::as_str));
    required.extend(required_figures);
    let table = Table::read(path, &required)?;
    if table.rows().len() > MAX_ROWS {
        return Err(InputError::new(path, format!("over the limit of {MAX_ROWS} rows")));
    }

    let mut columns = Columns::new();
    let mut numbers = Vec::new();
    let mut add = |names: &[&str], kind: Option<Numbers>| {
        if let Some(column) = table.column_named_any(names)? {
            columns.insert(names[0].to_owned(), column);
            numbers.extend(kind.map(|kind| (column, kind)));
        }
        Ok::<(), InputError>(())
    };
    for &dimension in Dimension::ALL {
        add(&[&column_name(dimension), dimension.about().key], Some(Numbers::Whole))?;
    }
    for name in REQUIRED_OF_JOB.iter().chain(&OPTIONAL_WHOLE_NUMBERS) {
        add(&[name], Some(Numbers::Whole))?;
    }
    for name in required_figures.iter().chain(optional_figures) {
        add(&[name], Some(Numbers::Any))?;
    }
    for name in OPTIONAL_TEXTS {
        add(&[name], None)?;
    }
    Ok((table.with_numbers(numbers), columns))
}

#[derive(Clone, Copy)]
struct Cells<'a> {
    row: Row<'a>,
    columns: &'a Columns,
}

impl<'a> Cells<'a> {
    fn column(&self, name: &str) -> Option<Column> {
        self.columns.get(name).copied()
    }

    fn error(&self, name: &str, cause: impl std::fmt::Display) -> InputError {
        self.row.error(cause).in_column(name)
    }

    fn get<T>(
        &self,
        name: &str,
        read: fn(&Row<'a>, Column) -> Result<T, InputError>,
    ) -> Result<Option<T>, InputError> {
        self.row.optional(self.column(name), read)
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        self.column(name).filter(|&column| !self.row.is_unknown(column)).map(|column| self.row.text(column))
    }

    fn count(&self, name: &str) -> Result<u32, InputError> {
        self.get(name, Row::count)?.ok_or_else(|| self.error(name, "empty, but must be a number"))
    }

    /// Zero means that the size does not apply.
    fn size(&self, name: &str) -> Result<Option<u32>, InputError> {
        Ok(self.get(name, Row::whole)?.filter(|&size| size > 0))
    }

    fn is_on(&self, name: &str) -> Result<bool, InputError> {
        Ok(self.get(name, Row::flag)?.unwrap_or(false))
    }

    fn model(&self) -> Result<ModelSizes, InputError> {
        let dtype = self.text("dtype").map(str::to_lowercase);
        if let Some(other) = dtype.as_deref().filter(|dtype| !["bf16", "fp16", "fp32"].contains(dtype)) {
            return Err(self.error("dtype", format!("{other:?} is not bf16, fp16 or fp32")));
        }
        Ok(ModelSizes {
            name: self.text("model").map(str::to_owned),
            num_layers: Some(self.count("num_layers")?),
            hidden_size: Some(self.count("hidden_size")?),
            ffn_hidden_size: self.get("ffn_hidden_size", Row::count)?,
            num_attention_heads: self.get("num_attention_heads", Row::count)?,
            num_query_groups: self.size("num_query_groups")?,
            kv_channels: self.size("kv_channels")?,
            vocab_size: Some(self.count("vocab_size")?),
            seq_length: Some(self.count("seq_length")?),
            swiglu: self.get("swiglu", Row::flag)?,
            untied_embeddings: self.get("untied_embeddings", Row::flag)?,
            flash_attention: self.get("flash_attention", Row::flag)?,
            dropout: self.get("dropout", Row::flag)?,
            dtype,
            num_experts: self.size("num_experts")?,
            moe_router_topk: self.size("moe_router_topk")?,
            moe_ffn_hidden_size: self.size("moe_ffn_hidden_size")?,
            moe_shared_ffn_hidden_size: self.size("moe_shared_ffn_hidden_size")?,
            q_lora_rank: self.size("q_lora_rank")?,
            kv_lora_rank: self.size("kv_lora_rank")?,
            mtp_num_layers: self.size("mtp_num_layers")?,
            ..ModelSizes::default()
        })
    }

    fn layout(&self) -> Result<Layout, InputError> {
        let mut layout = Layout { num_layer_list: self.layer_list()?, ..Layout::default() };
        for &dimension in Dimension::ALL {
            if let Some(value) = self.dimension(dimension)? {
                layout.set(dimension, value);
            }
        }
        layout.sp &= layout.tp > 1;
        if self.dimension(Dimension::Recompute)? == Some(1) {
            if layout.recompute.is_selective() {
                let name = column_name(Dimension::SelectiveRecompute);
                return Err(self.error(&name, "full and selective recompute exclude each other"));
            }
            layout.recompute = Recompute::of_layers(self.size("recompute_layers")?);
        }
        Ok(layout)
    }

    fn dimension(&self, dimension: Dimension) -> Result<Option<u32>, InputError> {
        let name = column_name(dimension);
        if dimension.about().is_toggle {
            Ok(self.get(&name, Row::flag)?.map(u32::from))
        } else if REQUIRED_DIMENSIONS.contains(&dimension) {
            self.count(&name).map(Some)
        } else {
            self.get(&name, Row::count)
        }
    }

    fn layer_list(&self) -> Result<Vec<u32>, InputError> {
        let list = self.text("num_layer_list").unwrap_or_default();
        let counts = list.split([',', ';', ' ', '[', ']']).filter(|count| !count.is_empty());
        let counts: Result<_, _> = counts.map(str::parse).collect();
        counts.map_err(|_| self.error("num_layer_list", format!("{list:?} is not a list such as 7,9,9,7")))
    }

    fn job(&self) -> Result<(Workload, Layout), InputError> {
        let flags =
            self.text("flags").unwrap_or_default().split("--").map(str::trim).filter(|flag| !flag.is_empty());
        let spelled = |flag: &str| {
            format!("--{}", if flag.contains('=') { flag.to_owned() } else { flag.replacen(' ', "=", 1) })
        };
        let workload = Workload {
            model: self.model()?,
            cluster: Cluster {
                devices: self.count("devices")?,
                devices_per_node: self.count("devices_per_node")?,
            },
            global_batch_size: self.count("global_batch_size")?,
            arguments: flags.map(spelled).collect(),
        };
        let layout = self.layout()?;
        workload.check_arithmetic(&layout).map_err(|rule| self.row.error(rule))?;
        Ok((workload, layout))
    }

    fn run(&self) -> Result<MeasuredRun, InputError> {
        let (workload, layout) = self.job()?;
        let step_ms = self.get(STEP_TIME, Row::positive)?;
        let out_of_memory = self.is_on(OUT_OF_MEMORY)?;
        if out_of_memory && step_ms.is_some() {
            return Err(self.error(OUT_OF_MEMORY, "a run that ran out of memory cannot have a step time"));
        }
        let peak = self.get(RESERVED, Row::positive)?;
        Ok(MeasuredRun {
            step_ns: step_ms.map(|ms| ms * NS_PER_MS),
            stage_memory_bytes: peak.map(|mib| (0, mib * MIB)).into_iter().collect(),
            out_of_memory,
            limit_bytes: self.get(LIMIT, Row::positive)?.map(|mib| mib * MIB),
            ..MeasuredRun::new(workload, layout)
        })
    }
}
