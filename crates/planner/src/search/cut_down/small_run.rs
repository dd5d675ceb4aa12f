//! A small run, and the cuts that every kind of it makes: fewer layers, on fewer devices.

use std::fmt::Display;

use profile_agent_core::job::{Cluster, Layout, Recompute, Workload};
use profile_agent_core::trainers::{Arguments, Flag, Relation, flag};

/// One of each kind where dense layers precede experts, and else a first layer and a later one.
pub(super) const LAYERS: u32 = 2;

/// A job and the layout to run it in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SmallRun {
    pub job: Workload,
    pub layout: Layout,
}

impl SmallRun {
    /// Whether another run is this one. A size that only one of them states does not count.
    pub fn is_like(&self, job: &Workload, layout: &Layout) -> bool {
        let size = |job: &Workload| (job.cluster.devices, job.global_batch_size, job.model.num_layers);
        size(job) == size(&self.job)
            && job.usual_form(layout) == self.job.usual_form(&self.layout)
            && job.model.relation_to(&self.job.model) >= Relation::SameBlocks
    }

    /// The fewest layers that show each kind: two where a model has dense layers beside those with experts.
    pub(super) fn kinds_of_layer(&self) -> u32 {
        let arguments = &self.job.arguments;
        let has_dense_layers = starts_dense(arguments) || alternates_layers(arguments);
        if self.job.model.num_experts.is_some() && has_dense_layers { 2 } else { 1 }
    }

    /// Cuts the model to `layers` layers on `pp` plain stages.
    pub(super) fn keep_layers(&mut self, layers: u32, pp: u32) {
        let has_layer_to_spare = layers > pp;
        let recompute = match self.layout.recompute {
            Recompute::Layers(_) if has_layer_to_spare => Recompute::Layers(1),
            Recompute::Layers(_) => Recompute::Full,
            other => other,
        };
        self.layout = Layout { pp, vpp: 1, recompute, num_layer_list: Vec::new(), ..self.layout.clone() };
        self.job.model.num_layers = Some(layers);

        let dense_layers = u32::from(has_layer_to_spare);
        if starts_dense(&self.job.arguments) {
            self.replace_value(flag::FIRST_K_DENSE_REPLACE, dense_layers);
        }
        if alternates_layers(&self.job.arguments) {
            self.replace_value(flag::MOE_LAYER_FREQ, 1 + dense_layers);
        }
    }

    /// Uses as many of the devices as whole replicas on equally full nodes can.
    pub(super) fn fill(&mut self, room: Cluster) {
        let replica = self.layout.tp * self.layout.cp * self.layout.pp;
        let fills_nodes_equally =
            |devices: u32| devices <= room.devices_per_node || devices.is_multiple_of(room.devices_per_node);
        let most_replicas = room.devices / replica;
        self.layout.dp = (1..=most_replicas).rfind(|dp| fills_nodes_equally(dp * replica)).unwrap_or(1);

        let devices = self.layout.dp * replica;
        self.job.cluster = Cluster { devices, devices_per_node: room.devices_per_node.min(devices) };
    }

    /// Changes a flag's value where the job has that flag.
    pub(super) fn replace_value(&mut self, flag: Flag, value: impl Display) {
        if self.job.arguments.has(flag) {
            self.job.arguments.set(flag, value);
        }
    }
}

fn starts_dense(arguments: &Arguments) -> bool {
    arguments.number(flag::FIRST_K_DENSE_REPLACE).is_some_and(|layers| layers > 0.0)
}

fn alternates_layers(arguments: &Arguments) -> bool {
    arguments.value(flag::MOE_LAYER_FREQ).is_some_and(|value| !matches!(value, "1" | "-1"))
}
