//! The nodes and devices that each launcher starts, and what Slurm tells a script.

use crate::bash::{Folder, shown};

#[test]
fn each_launcher_gives_its_nodes_and_devices() {
    let folder = Folder::new();
    let slurm = "#SBATCH -N3 --ntasks-per-node 8 # all\n#SBATCH --gres=gpu:a100:4\n";
    for (launcher, nodes, per_node) in [
        ("torchrun --nproc-per-node=8", Some(1), Some(8)),
        ("torchrun --nnodes 2:2 --nproc_per_node 4", Some(2), Some(4)),
        ("torchrun --nnodes 1:4 --nproc_per_node 4", None, Some(4)),
        ("torchrun $(cat options) --nproc_per_node 4", None, Some(4)),
        ("msrun --worker_num 16 --local_worker_num 8", Some(2), Some(8)),
        ("deepspeed --num_nodes 2 --num_gpus 8", Some(2), Some(8)),
        ("deepspeed --include a:0,1,2,3@b:4,5,6,7", Some(2), Some(4)),
        ("accelerate launch --num_machines 2 --num_processes 16", Some(2), Some(8)),
        ("mpirun -np 24 --npernode 8 -x A python3", Some(3), Some(8)),
        ("mpirun -n 16 --map-by ppr:4:node python3", Some(4), Some(4)),
        ("mpiexec -n 16 -ppn 8 python3", Some(2), Some(8)),
        ("mpirun -H a:8,b:8 python3", Some(2), Some(8)),
        ("horovodrun -np 8 -H a:4,b:4,c:4 python", Some(2), Some(4)),
        ("mpirun -np 16 --hostfile hosts python3", None, None),
        ("mpirun -np 2 -npernode 1 torchrun --nnodes 2 --nproc_per_node 8", Some(2), Some(8)),
        ("srun -N2 -n16 python3 -u", Some(2), Some(8)),
        ("srun --nodes=2 --ntasks-per-node=4 numactl --interleave=all python3", Some(2), Some(4)),
        ("#SBATCH --nodes=4\n#SBATCH --ntasks=32\nsrun python3", Some(4), Some(8)),
        ("sbatch --nodes 2 <<END\n#SBATCH -N 9\n#SBATCH --ntasks-per-node=8\nsrun python3", Some(2), Some(8)),
        ("SLURMsrun --container-image x.sqsh python3", Some(3), Some(8)),
        ("SLURMsrun -N 2 python3", Some(2), Some(8)),
        ("SLURMmpirun -np $SLURM_NTASKS python3", Some(3), Some(8)),
        ("SLURMsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node gpu", Some(3), Some(4)),
        (
            "SLURMsrun torchrun --nnodes $(wc -l < hosts) --nproc_per_node $SLURM_GPUS_ON_NODE",
            Some(3),
            Some(4),
        ),
    ] {
        let launcher =
            launcher.strip_prefix("SLURM").map_or(launcher.to_owned(), |rest| format!("{slurm}{rest}"));
        let end = if launcher.contains("<<END") { "END\n" } else { "" };
        let report =
            folder.read(format!("{launcher} pretrain_gpt.py --num-layers 8\n{end}")).unwrap().report();
        assert_eq!((report.nodes, report.devices_per_node), (nodes, per_node), "{launcher}");
    }
}

#[test]
fn slurm_sets_what_the_directives_ask_for_and_no_more() {
    let script = "#!/bin/bash\n#SBATCH --nodes=4 -c 12\n#SBATCH --ntasks-per-node=2\n#SBATCH --gpus-per-node=h100:4\n\
        ##SBATCH --nodes=5\ncd .\n#SBATCH --nodes=6\n\
        srun python3 pretrain_gpt.py --a $SLURM_JOB_NUM_NODES $SLURM_NTASKS $SLURM_NTASKS_PER_NODE \
        $SLURM_CPUS_PER_TASK $SLURM_GPUS_PER_NODE $SLURM_GPUS_ON_NODE --seed $SLURM_JOB_ID";
    let script = Folder::new().read(script).unwrap();
    assert_eq!(shown(&script)["--a"], "4 8 2 12 h100:4 4");
    assert_eq!(script.report().unknown, ["--seed"]);
}
