//! The time that FSDP's collectives add to a micro-batch.

use profile_agent_core::capture::Sharding;
use profile_agent_core::profile::RankProfile;

use super::network::{Network, RankGroup, exposed_ns};
use super::parameters::Speeds;
use crate::cost::{CollectiveKind, Links};
use crate::device::Hardware;

/// The collectives of one micro-batch, one after the other.
#[derive(Clone, Copy, Debug)]
pub struct ShardTraffic {
    ns: f64,
    /// The share of them that compute can hide.
    hidden_share: f64,
}

impl ShardTraffic {
    /// For the model that `rank` captured, were it on that cluster under `wanted`.
    pub fn of(rank: &RankProfile, wanted: &Sharding, cluster: &ShardCluster<'_>) -> Self {
        let speeds = Speeds::prior(cluster.hardware).centre;
        let network = Network::new(&speeds, cluster.links, cluster.hardware, cluster.devices_per_node);
        let shards = RankGroup { size: wanted.shard_size, stride: 1 };
        let replicas =
            RankGroup { size: cluster.ranks / wanted.shard_size.max(1), stride: wanted.shard_size };
        let captured = rank.job.sharding.as_ref().unwrap_or(wanted);
        let all_bytes = rank.job.parameter_bytes.unwrap_or(0).max(1);
        let trained_share = rank.job.trained_bytes.unwrap_or(all_bytes) as f64 / all_bytes as f64;

        let mut ns = 0.0;
        for block in rank.blocks() {
            let weights = captured.gathered_bytes(block.info.parameter_bytes.unwrap_or(0));
            let gradients = trained_share * weights;
            let gathers = if wanted.reshards && block.kind().is_layer() { 2.0 } else { 1.0 };
            ns += gathers * network.named_collective_ns(CollectiveKind::AllGather, weights, shards);
            ns += network.named_collective_ns(CollectiveKind::ReduceScatter, gradients, shards);
            let own_part = gradients / f64::from(wanted.shard_size.max(1));
            ns += network.named_collective_ns(CollectiveKind::AllReduce, own_part, replicas);
        }
        Self { ns, hidden_share: network.hidden_share(cluster.hardware.kind()) }
    }

    /// What is left of them beside so much compute.
    pub fn exposed_ns(&self, compute_ns: f64) -> f64 {
        exposed_ns(self.ns, compute_ns, self.hidden_share)
    }
}

pub struct ShardCluster<'a> {
    pub hardware: &'a Hardware,
    pub links: &'a Links,
    pub ranks: u32,
    pub devices_per_node: u32,
}
