//! Writing a result folder under Tinker's names.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use profile_agent_core::io::{DATA_MODE, write_whole};
use profile_agent_core::job::{Dimension, Layout, Workload};
use profile_agent_core::units::{MIB, NS_PER_MS};
use profile_agent_planner::cost::Estimate;
use tempfile::TempDir;

/// The dimensions that Tinker has, in the order of its columns.
const TINKERS_DIMENSIONS: [Dimension; 8] = [
    Dimension::Tp,
    Dimension::Sp,
    Dimension::Ep,
    Dimension::Mbs,
    Dimension::Dp,
    Dimension::Pp,
    Dimension::Recompute,
    Dimension::DistOpt,
];
const TINKERS_RESULTS: [&str; 6] =
    ["num_layers_list", "time_costs", "mem_costs", "time_cost", "mem_cost", "tokens_per_npu_per_sec"];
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

fn milliseconds(ns: f64) -> String {
    format!("{:.3}", ns / NS_PER_MS)
}

fn thousands_of_mib(bytes: f64) -> String {
    format!("{:.6}", bytes / MIB / 1e3)
}

/// As Python prints one.
fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(", "))
}

/// A part of a layout that Tinker does not have.
enum FurtherColumn {
    Dimension(Dimension),
    RecomputedLayers,
    Switches,
}

impl FurtherColumn {
    /// The first four keep the places that the first release gave them.
    fn all() -> Vec<Self> {
        const FIRST: [Dimension; 3] = [Dimension::Cp, Dimension::Vpp, Dimension::SelectiveRecompute];
        let is_later =
            |dimension: &Dimension| !TINKERS_DIMENSIONS.contains(dimension) && !FIRST.contains(dimension);
        let later = Dimension::ALL.iter().copied().filter(is_later);
        let mut columns: Vec<Self> = FIRST.into_iter().chain(later).map(Self::Dimension).collect();
        columns.insert(2, Self::RecomputedLayers);
        columns.push(Self::Switches);
        columns
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Dimension(dimension) => dimension.about().key,
            Self::RecomputedLayers => "recompute_layers",
            Self::Switches => "switches",
        }
    }

    fn cell(&self, layout: &Layout) -> String {
        match self {
            Self::Dimension(dimension) => layout.get(*dimension).to_string(),
            Self::RecomputedLayers => {
                layout.recompute.count().map_or(String::new(), |count| count.to_string())
            }
            // Words come first, since a spreadsheet takes a cell that starts with a dash for a formula.
            Self::Switches => layout.switches.to_string(),
        }
    }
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
        let further = if further_columns { FurtherColumn::all() } else { Vec::new() };
        let dimensions = TINKERS_DIMENSIONS.map(|dimension| dimension.about().key);
        table.write_record(
            dimensions.into_iter().chain(TINKERS_RESULTS).chain(further.iter().map(FurtherColumn::name)),
        )?;
        for estimate in estimates {
            let estimate = estimate?;
            let layout = &estimate.layout;
            let mut row = Vec::from(TINKERS_DIMENSIONS.map(|dimension| layout.get(dimension).to_string()));
            row.extend(self.results(&estimate));
            row.extend(further.iter().map(|column| column.cell(layout)));
            table.write_record(row)?;
        }
        Ok(write_whole(&self.draft.path().join("results.csv"), &table.into_inner()?, DATA_MODE)?)
    }

    /// In the order of [`TINKERS_RESULTS`].
    fn results(&self, estimate: &Estimate) -> [String; 6] {
        let stages = &estimate.stages;
        [
            list(estimate.layout.num_layer_list.iter().map(u32::to_string)),
            list(stages.iter().map(|stage| milliseconds(stage.time.total()))),
            list(stages.iter().map(|stage| thousands_of_mib(stage.memory.total()))),
            milliseconds(estimate.step_ns()),
            thousands_of_mib(estimate.memory_bytes()),
            estimate
                .tokens_per_device_per_s(self.workload)
                .map_or(String::new(), |rate| format!("{rate:.3}")),
        ]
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
