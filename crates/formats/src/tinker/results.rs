//! Writing a result folder under Tinker's names.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use profile_agent_core::io::{DATA_MODE, write_whole};
use profile_agent_core::job::Workload;
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost::Estimate;
use tempfile::TempDir;

const COLUMNS: &str = "tp,sp,ep,mbs,dp,pp,recompute,dist_opt,num_layers_list,time_costs,mem_costs,time_cost,\
                       mem_cost,tokens_per_npu_per_sec";
/// For the dimensions that Tinker does not have.
const FURTHER_COLUMNS: &str = "cp,vpp,recompute_layers,selective_recompute";
/// These keep a file's name under 255 bytes.
const MAX_LABEL_BYTES: usize = 60;
const MAX_LIST_BYTES: usize = 80;

/// Users' text as a part of a file name that means nothing to a shell.
pub fn file_name_part(text: &str) -> String {
    let plain = text.chars().map(|c| if c.is_alphanumeric() || "._-+".contains(c) { c } else { '_' });
    let mut part = String::new();
    for c in plain.skip_while(|c| ".-".contains(*c)) {
        if part.len() + c.len_utf8() > MAX_LABEL_BYTES {
            break;
        }
        part.push(c);
    }
    if part.is_empty() { "model".to_owned() } else { part }
}

/// A result folder, which stays hidden until it is finished.
pub struct ResultFolder<'a> {
    parent: &'a Path,
    draft: TempDir,
    label: String,
    workload: &'a Workload,
}

impl<'a> ResultFolder<'a> {
    pub fn create(parent: &'a Path, label: &str, workload: &'a Workload) -> Result<Self> {
        let create = || {
            fs::create_dir_all(parent)?;
            let mut builder = tempfile::Builder::new();
            let draft = builder
                .prefix(".profile-agent-")
                .permissions(Permissions::from_mode(0o750))
                .tempdir_in(parent)?;
            fs::create_dir(draft.path().join("configs")).map(|()| draft)
        };
        let draft = create()
            .map_err(|error| anyhow::anyhow!("cannot write in {}: {}", parent.display(), error.kind()))?;
        Ok(Self { parent, draft, label: file_name_part(label), workload })
    }

    pub fn write_table(
        &self,
        estimates: impl Iterator<Item = Result<Estimate>>,
        further_columns: bool,
    ) -> Result<()> {
        let mut table = csv::Writer::from_writer(Vec::new());
        table
            .write_record(COLUMNS.split(',').chain(FURTHER_COLUMNS.split(',').filter(|_| further_columns)))?;
        let (ms, thousands) =
            (|ns: f64| format!("{:.3}", ns / NS_PER_MS), |bytes: f64| format!("{:.6}", bytes / MIB / 1e3));
        let list = |items: Vec<String>| format!("[{}]", items.join(", "));
        for estimate in estimates {
            let estimate = estimate?;
            let (l, stages) = (&estimate.layout, &estimate.stages);
            let sizes = [
                l.tp,
                l.sp.into(),
                l.ep,
                l.mbs,
                l.dp,
                l.pp,
                l.recompute.is_whole().into(),
                l.dist_opt.into(),
            ];
            let mut row: Vec<String> = sizes.iter().map(u32::to_string).collect();
            row.extend([
                list(l.num_layer_list.iter().map(u32::to_string).collect()),
                list(stages.iter().map(|stage| ms(stage.time.total())).collect()),
                list(stages.iter().map(|stage| thousands(stage.memory.total())).collect()),
                ms(estimate.step_ns()),
                thousands(estimate.memory_bytes()),
                estimate
                    .tokens_per_device_per_s(self.workload)
                    .map_or(String::new(), |rate| format!("{rate:.3}")),
            ]);
            if further_columns {
                let recomputed = l.recompute.count().map_or(String::new(), |count| count.to_string());
                row.extend([
                    l.cp.to_string(),
                    l.vpp.to_string(),
                    recomputed,
                    u8::from(l.recompute.is_selective()).to_string(),
                ]);
            }
            table.write_record(row)?;
        }
        Ok(write_whole(&self.draft.path().join("results.csv"), &table.into_inner()?, DATA_MODE)?)
    }

    /// `rank` counts from 1.
    pub fn write_script(&self, rank: usize, estimate: &Estimate, content: &[u8], mode: u32) -> Result<()> {
        let layout = &estimate.layout;
        let mut layers = layout.num_layer_list.iter().map(u32::to_string).collect::<Vec<_>>().join("_");
        if layers.len() > MAX_LIST_BYTES {
            layers.truncate(layers[..MAX_LIST_BYTES].rfind('_').unwrap_or(0));
            layers += "_etc";
        }
        let name = format!(
            "{}-rank{rank}_seq{}_tp{}_pp{}_sp{}_distopt{}_mbs{}_gbs{}_L{layers}_rc{}_time{:.3}_mem{:.2}.sh",
            self.label,
            self.workload.model.seq_length.unwrap_or(0),
            layout.tp,
            layout.pp,
            u8::from(layout.sp),
            u8::from(layout.dist_opt),
            layout.mbs,
            self.workload.global_batch_size,
            u8::from(layout.recompute.is_whole()),
            estimate.step_ns() / NS_PER_MS,
            estimate.memory_bytes() / MIB,
        );
        Ok(write_whole(&self.draft.path().join("configs").join(name), content, mode)?)
    }

    /// Writes the log and gives the folder its name. An earlier folder of that name is kept.
    pub fn finish(self, log: &str, limit_bytes: f64) -> Result<PathBuf> {
        write_whole(&self.draft.path().join("search.log"), log.as_bytes(), DATA_MODE)?;
        let cluster = self.workload.cluster;
        let name = format!(
            "{}-gbs{}-{:.0}-{}nodes{}npus-{}",
            self.label,
            self.workload.global_batch_size,
            limit_bytes / MIB,
            cluster.devices.div_ceil(cluster.devices_per_node),
            cluster.devices_per_node,
            jiff::ZonedDateTime::now().strftime("%Y-%m-%d-%H-%M-%S"),
        );
        let mut path = self.parent.join(&name);
        for repeat in 2.. {
            // Creating it claims the name, also against another search in the same second.
            match fs::create_dir(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                    path = self.parent.join(format!("{name}-{repeat}"));
                }
                _ => break,
            }
        }
        fs::rename(self.draft.path(), &path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
