//! Captures of a made-up four-layer job, with round figures.

use std::path::{Path, PathBuf};
use std::process::Command;

use profile_agent_core::capture::*;
use profile_agent_core::job::{Layout, ModelSizes};
use serde_json::Value;

const MS: u64 = 1_000_000;
const MIB: u64 = 1 << 20;
const BLOCKS: [(&str, ModuleKind); 9] = [
    ("embedding", ModuleKind::Head),
    ("rotary_pos_emb", ModuleKind::Head),
    ("decoder.layers.0", ModuleKind::Layer),
    ("decoder.layers.1", ModuleKind::Layer),
    ("decoder.layers.2", ModuleKind::Layer),
    ("decoder.layers.3", ModuleKind::Layer),
    ("decoder.final_layernorm", ModuleKind::Norm),
    ("output_layer", ModuleKind::Tail),
    ("<loss>", ModuleKind::Loss),
];

/// Block `i` of [`BLOCKS`] takes `(i + 1) · mbs` ms forward and twice that backward. It keeps
/// `256 · mbs` MiB, and peaks at twice that. A layer recomputes for 1 ms, and then first keeps nothing.
#[derive(Clone)]
pub struct Trial {
    pub id: u64,
    pub layout: Layout,
    pub model: ModelSizes,
    pub ranks_per_node: u32,
    pub switches: Vec<String>,
    pub timed: bool,
    pub has_peaks: bool,
    pub out_of_memory: bool,
}

impl Trial {
    pub fn new(id: u64, layout: Layout) -> Self {
        let model = ModelSizes {
            num_layers: Some(4),
            hidden_size: Some(1024),
            num_attention_heads: Some(16),
            seq_length: Some(2048),
            vocab_size: Some(32000),
            dtype: Some("bf16".into()),
            ..ModelSizes::default()
        };
        let switches = Vec::new();
        Self {
            id,
            layout,
            model,
            ranks_per_node: 8,
            switches,
            timed: true,
            has_peaks: true,
            out_of_memory: false,
        }
    }

    pub fn write(&self, folder: &Path) {
        std::fs::create_dir_all(folder).unwrap();
        let Layout { tp, pp, cp, dp, .. } = self.layout;
        (0..tp * pp * cp * dp).for_each(|rank| self.write_rank(folder, rank, rank / (tp * cp * dp)).unwrap());
    }

    fn write_rank(&self, folder: &Path, rank: u32, stage: u32) -> std::io::Result<()> {
        let Layout { tp, pp, cp, dp, mbs, .. } = self.layout;
        let header = Header {
            launch_id: format!("trial{}", self.id),
            started_unix_ns: self.id * 1000 * MS,
            rank,
            world_size: tp * pp * cp * dp,
            local_rank: Some(rank % self.ranks_per_node),
            local_world_size: Some(self.ranks_per_node),
            ..Header::default()
        };
        let mut writer = Writer::create(folder, &header, 1 << 20)?;
        let (model, layout, switches) =
            (self.model.clone(), Some(self.layout.clone()), self.switches.clone());
        writer.record(Record::Job(&Job { model, layout, stage, switches, ..Job::default() }))?;
        let shapes =
            |length| vec![TensorShape { shape: vec![length, mbs.into(), 1024], dtype: "bfloat16".into() }];
        let ids: Vec<u32> = (0..9u32).filter(|id| id.saturating_sub(2).min(3) * pp / 4 == stage).collect();
        for &id in &ids {
            let (path, kind) = BLOCKS[id as usize];
            writer.record(Record::Module(&Module {
                id,
                path: path.into(),
                kind: Some(kind),
                parameter_bytes: Some(100 * MIB / u64::from(tp)),
                input_shapes: Some(shapes(2048)),
                output_shapes: Some(shapes(2048)),
                ..Module::default()
            }))?;
        }
        if self.out_of_memory {
            let module = Some("decoder.layers.0".into());
            writer.record(Record::OutOfMemory(&OutOfMemory { module, ..OutOfMemory::default() }))?;
            return writer.flush();
        }
        for index in 0..3 {
            for &id in &ids {
                self.calls(id).iter().try_for_each(|call| writer.call(call))?;
            }
            for (part, pass) in
                [("attention", Pass::Forward), ("mlp", Pass::Backward), ("mlp", Pass::Backward)]
            {
                let call = Collective {
                    kind: "all_gather".into(),
                    module: Some(2),
                    pass: Some(pass),
                    part: Some(part.into()),
                    group_size: tp,
                    input_shapes: shapes(1024),
                    output_shapes: shapes(2048),
                    ..Collective::default()
                };
                (tp > 1 && stage == 0).then(|| writer.record(Record::Collective(&call))).transpose()?;
            }
            writer.record(Record::Step(&Step { index, duration_ns: 9000 * MS, ..Step::default() }))?;
        }
        for (index, ms) in [(3, 1000), (4, 1100), (5, 2400)].into_iter().filter(|_| self.timed) {
            let step = Step { index, kind: StepKind::Timed, duration_ns: ms * MS, ..Step::default() };
            writer.record(Record::Step(&step))?;
        }
        writer.record(Record::Closed)?;
        writer.flush()
    }

    fn calls(&self, id: u32) -> Vec<Call> {
        let size = u64::from(self.layout.mbs);
        let (duration_ns, kept) = (u64::from(id + 1) * size * MS, 256 * size * MIB);
        let forward = Call {
            module: id,
            start_ns: id.into(),
            duration_ns,
            change_bytes: Some(kept as i64),
            peak_bytes: self.has_peaks.then_some(2 * kept),
            ..Call::default()
        };
        let backward = Call {
            pass: Pass::Backward,
            duration_ns: 2 * duration_ns,
            change_bytes: Some(-(kept as i64)),
            ..forward
        };
        if !self.layout.recompute.is_whole() || !BLOCKS[id as usize].1.is_layer() {
            return vec![forward, backward];
        }
        vec![
            Call { change_bytes: Some(0), ..forward },
            Call { pass: Pass::Recompute, duration_ns: MS, ..forward },
            Call { duration_ns: backward.duration_ns + MS, recompute_ns: MS, ..backward },
        ]
    }
}

pub struct Done {
    pub status: i32,
    pub out: String,
    pub log: String,
}

impl Done {
    /// The folder that an export printed.
    pub fn folder(&self, base: &Path) -> PathBuf {
        assert_eq!(self.status, 0, "{}", self.log);
        base.join(self.out.trim())
    }

    pub fn json(&self) -> Value {
        assert_eq!(self.status, 0, "{}", self.log);
        serde_json::from_str(&self.out).unwrap()
    }
}

pub fn cli(folder: &Path, arguments: &str) -> Done {
    let mut command = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
    let done = command.args(arguments.split_whitespace()).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Done { status: done.status.code().unwrap(), out: text(done.stdout), log: text(done.stderr) }
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}
