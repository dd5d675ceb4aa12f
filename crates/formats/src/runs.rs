//! Tables of layouts and of measured runs. `docs/planning.md` lists their columns.

use std::path::Path;

use profile_agent_core::io::{Column, InputError, Row, Table};
use profile_agent_core::job::{Cluster, Layout, ModelSizes, Recompute, Workload};
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost::MeasuredRun;

const MAX_ROWS: usize = 100_000;
const REQUIRED: [&str; 19] = [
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
    "tp",
    "sp",
    "pp",
    "dp",
    "micro_batch_size",
    "dist_opt",
    "recompute",
];
const OPTIONAL: [&str; 23] = [
    "model",
    "cp",
    "ep",
    "vpp",
    "recompute_layers",
    "selective_recompute",
    "num_layer_list",
    "num_query_groups",
    "kv_channels",
    "dropout",
    "dtype",
    "num_experts",
    "moe_router_topk",
    "moe_ffn_hidden_size",
    "moe_shared_ffn_hidden_size",
    "q_lora_rank",
    "kv_lora_rank",
    "mtp_num_layers",
    "flags",
    "step_ms",
    "first_stage_reserved_mib",
    "oom",
    "memory_limit_mib",
];

/// Measurements that the table may have are ignored.
pub fn read_layouts(path: &Path) -> Result<Vec<(Workload, Layout)>, InputError> {
    read(path, &REQUIRED, |cells| cells.job())
}

pub fn read_runs(path: &Path) -> Result<Vec<MeasuredRun>, InputError> {
    read(path, &[REQUIRED.as_slice(), &["step_ms"]].concat(), |cells| cells.run())
}

fn read<T>(
    path: &Path,
    required: &[&str],
    of_row: fn(Cells) -> Result<T, InputError>,
) -> Result<Vec<T>, InputError> {
    let table = Table::read(path, required)?;
    if table.rows().len() > MAX_ROWS {
        return Err(InputError::new(path, format!("over the limit of {MAX_ROWS} rows")));
    }
    let columns: Vec<_> =
        REQUIRED.iter().chain(&OPTIONAL).filter_map(|&name| Some((name, table.column(name)?))).collect();
    table.rows().map(|row| of_row(Cells { row, columns: &columns })).collect()
}

#[derive(Clone, Copy)]
struct Cells<'a> {
    row: Row<'a>,
    columns: &'a [(&'a str, Column)],
}

impl<'a> Cells<'a> {
    fn column(&self, name: &str) -> Option<Column> {
        self.columns.iter().find(|(known, _)| *known == name).map(|(_, column)| *column)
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
        let list = self.text("num_layer_list").unwrap_or_default();
        let counts = list.split([',', ';', ' ', '[', ']']).filter(|count| !count.is_empty()).map(str::parse);
        let not_a_list = |_| self.error("num_layer_list", format!("{list:?} is not a list such as 7,9,9,7"));
        let tp = self.count("tp")?;
        let recompute = self.is_on("recompute")?;
        let selective = self.is_on("selective_recompute")?;
        if recompute && selective {
            return Err(self
                .error("selective_recompute", "full and selective recompute exclude each other".to_owned()));
        }
        Ok(Layout {
            tp,
            sp: self.is_on("sp")? && tp > 1,
            ep: self.get("ep", Row::count)?.unwrap_or(1),
            cp: self.get("cp", Row::count)?.unwrap_or(1),
            pp: self.count("pp")?,
            vpp: self.get("vpp", Row::count)?.unwrap_or(1),
            dp: self.count("dp")?,
            mbs: self.count("micro_batch_size")?,
            dist_opt: self.is_on("dist_opt")?,
            recompute: Recompute::from_parts(recompute, self.size("recompute_layers")?, selective),
            num_layer_list: counts.collect::<Result<_, _>>().map_err(not_a_list)?,
        })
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
            switches: flags.map(spelled).collect(),
        };
        let layout = self.layout()?;
        workload.check_arithmetic(&layout).map_err(|rule| self.row.error(rule))?;
        Ok((workload, layout))
    }

    fn run(&self) -> Result<MeasuredRun, InputError> {
        let (workload, layout) = self.job()?;
        let (step_ms, out_of_memory) = (self.get("step_ms", Row::positive)?, self.is_on("oom")?);
        if out_of_memory && step_ms.is_some() {
            return Err(self.error("oom", "a run that ran out of memory cannot have a step time"));
        }
        let peak = self.get("first_stage_reserved_mib", Row::positive)?;
        Ok(MeasuredRun {
            step_ns: step_ms.map(|ms| ms * NS_PER_MS),
            stage_memory_bytes: peak.map(|mib| (0, mib * MIB)).into_iter().collect(),
            out_of_memory,
            limit_bytes: self.get("memory_limit_mib", Row::positive)?.map(|mib| mib * MIB),
            ..MeasuredRun::new(workload, layout)
        })
    }
}
