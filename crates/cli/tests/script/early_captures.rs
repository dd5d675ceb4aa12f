//! Captures in which the first release took Megatron's arguments at face value.

use profile_agent_core::capture::{Collective, Header, Job, Module, ModuleKind, Record, Writer};
use profile_agent_core::job::{Layout, ModelSizes};
use profile_agent_core::profile::{self, Run};
use profile_agent_core::trainers::ContextAlgorithm;
use profile_agent_planner::cost::workload_of;

const HIDDEN: u64 = 1024;
const HEAD_WIDTH: u64 = 64;
const LAYERS: u32 = 8;

#[derive(Default)]
struct Early {
    layout: Layout,
    /// Those that the layers were built with. The capture says 1 whatever they are.
    query_groups: u64,
    no_op_layers: &'static [u32],
    switches: &'static [&'static str],
    /// The group that attention sends all to all over.
    exchange: Option<u32>,
    lacks_last_stage: bool,
}

impl Early {
    fn read(&self) -> Run {
        let folder = tempfile::tempdir().unwrap();
        for stage in 0..self.layout.pp - u32::from(self.lacks_last_stage) {
            let header = Header { rank: stage, world_size: 16, ..Header::default() };
            let mut writer = Writer::create(folder.path(), &header, 1 << 16).unwrap();
            writer.record(Record::Job(&self.job(stage))).unwrap();
            for number in (0..LAYERS).filter(|number| number * self.layout.pp / LAYERS == stage) {
                writer.record(Record::Module(&self.layer(number))).unwrap();
            }
            if let Some(group_size) = self.exchange {
                let part = Some("attention".into());
                let call =
                    Collective { kind: "all_to_all".into(), part, group_size, ..Collective::default() };
                writer.record(Record::Collective(&call)).unwrap();
            }
            writer.flush().unwrap();
        }
        profile::load(&[folder.path().to_owned()]).unwrap().runs.remove(0)
    }

    fn job(&self, stage: u32) -> Job {
        Job {
            model: ModelSizes {
                num_layers: Some(LAYERS),
                hidden_size: Some(HIDDEN as u32),
                ffn_hidden_size: Some(4096),
                num_attention_heads: Some(16),
                num_query_groups: Some(1),
                kv_channels: Some(HEAD_WIDTH as u32),
                swiglu: Some(true),
                dtype: Some("bf16".into()),
                ..ModelSizes::default()
            },
            layout: Some(self.layout.clone()),
            stage,
            switches: self.switches.iter().map(|switch| switch.to_string()).collect(),
            versions: [("megatron.core".into(), "0.12.1".into())].into(),
            ..Job::default()
        }
    }

    fn layer(&self, number: u32) -> Module {
        let matrices = HIDDEN * (2 * HIDDEN + 2 * self.query_groups * HEAD_WIDTH + 3 * 4096);
        let is_no_op = self.no_op_layers.contains(&number);
        Module {
            id: number,
            path: format!("decoder.layers.{number}"),
            kind: Some(if is_no_op { ModuleKind::NoopLayer } else { ModuleKind::Layer }),
            parameter_bytes: (!is_no_op).then_some(2 * (matrices / u64::from(self.layout.tp) + 2 * HIDDEN)),
            ..Module::default()
        }
    }
}

#[test]
fn one_query_group_stands_only_where_the_layers_have_one() {
    for (tp, query_groups) in [(8, 16), (1, 16), (1, 1)] {
        let run =
            Early { layout: Layout { tp, ..Layout::default() }, query_groups, ..Early::default() }.read();
        assert_eq!(run.model().num_query_groups, Some(query_groups as u32), "tp {tp}");
    }
}

#[test]
fn no_op_layers_are_taken_out_where_every_stage_was_captured() {
    let early =
        Early { layout: Layout { pp: 2, ..Layout::default() }, no_op_layers: &[0, 6, 7], ..Early::default() };
    let run = early.read();
    assert_eq!((run.model().num_layers, run.layout().num_layer_list), (Some(5), vec![3, 2]));
    assert_eq!(workload_of(&run).arguments.words(), ["--num-layers=8", "--noop-layers=0,6,7"]);
    assert_eq!(Early { lacks_last_stage: true, ..early }.read().model().num_layers, Some(LAYERS));
}

#[test]
fn defaults_are_not_taken_for_flags() {
    let switches =
        &["--fp8-wgrad", "--overlap-p2p-comm", "--schedules-method", "--swap-optimizer", "--use-gmm-fp8"];
    let arguments = workload_of(&Early { switches, ..Early::default() }.read()).arguments;
    assert_eq!(arguments.words(), ["--schedules-method=dualpipev", "--swap-optimizer"]);
}

#[test]
fn ulysses_is_told_by_its_collectives() {
    for (exchange, expected) in [
        (None, ContextAlgorithm::Ring),
        (Some(4), ContextAlgorithm::Ulysses),
        (Some(2), ContextAlgorithm::Hybrid(2)),
    ] {
        let run =
            Early { layout: Layout { cp: 4, ..Layout::default() }, exchange, ..Early::default() }.read();
        assert_eq!(ContextAlgorithm::of(&workload_of(&run).arguments), expected);
    }
}
