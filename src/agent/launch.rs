//! Who this process is, from what its launcher put in the environment.

use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use profile_agent_core::capture::Header;
use profile_agent_core::settings::Settings;

/// The part of a header that holds for every window of this process.
pub fn identify(settings: &Settings) -> Header {
    // torchrun's variables come first: under srun, Slurm's describe the torchrun and not its workers.
    let rank = settings
        .rank
        .or_else(|| first(&["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "RANK_ID"]));
    let world_size = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "RANK_SIZE"];
    let world_size = settings.world_size.or_else(|| first(&world_size));
    let rank = rank.unwrap_or(0);
    Header {
        launch_id: settings.run_id.clone().unwrap_or_else(launch_id),
        rank,
        world_size: world_size.unwrap_or(1).max(rank.saturating_add(1)),
        local_rank: first(&["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"]),
        // `LOCAL_SIZE` and `CROSS_RANK` are DeepSpeed's.
        local_world_size: first(&[
            "LOCAL_WORLD_SIZE",
            "LOCAL_SIZE",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
            "SLURM_NTASKS_PER_NODE",
        ]),
        node_rank: first(&["GROUP_RANK", "CROSS_RANK", "NODE_RANK", "SLURM_NODEID"]),
        host: std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned(),
        pid: std::process::id(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        memory_limit_bytes: settings.memory_limit_bytes,
        evidence: settings.evidence,
        ..Header::default()
    }
}

pub fn unix_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as u64)
}

/// The same on every rank of a launch. The master's address is left out, since nodes spell it
/// differently, and so is the restart count, which torchrun keeps for each node apart.
fn launch_id() -> String {
    let slurm = first::<u64>(&["SLURM_JOB_ID"]).map(|job| format!("job{job}"));
    let port = first::<u16>(&["MASTER_PORT"]).map(|port| format!("port{port}"));
    let parts: Vec<String> = slurm.into_iter().chain(port).collect();
    if parts.is_empty() { "local".into() } else { parts.join("-") }
}

fn first<T: FromStr>(variables: &[&str]) -> Option<T> {
    variables.iter().find_map(|name| std::env::var(name).ok()?.trim().parse().ok())
}
