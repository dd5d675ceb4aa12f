//! Tells from a log whether the trainer died for want of memory.
//!
//! The words alone do not: `set -x` echoes them, scripts search for them and print old logs, and trainers
//! warn with them. So only an error counts that Python or the C++ runtime reported as the end of a
//! process, and only if no error of its own cause follows it.

use std::collections::BTreeMap;

use profile_agent_core::units::parse_size;

const TRACEBACK: &str = "Traceback (most recent call last):";
const ABORT: &str = "terminate called after throwing an instance of '";
/// The lines after an error's first that may belong to its message. CANN's own code comes that late.
const MESSAGE_LINES: usize = 12;

/// Errors that mean it whatever their message, by the last part of their name.
const MEMORY_ERRORS: [&str; 4] = ["OutOfMemoryError", "MemoryError", "_ArrayMemoryError", "bad_alloc"];
/// Errors whose message must say it.
const GENERAL_ERRORS: [&str; 5] =
    ["RuntimeError", "AcceleratorError", "DistBackendError", "Error", "runtime_error"];
/// The words of PyTorch on each device, of NCCL and cuBLAS, and CANN's codes for a failed allocation.
const EXHAUSTED: [&str; 8] = [
    "NPU out of memory",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "DefaultCPUAllocator: can't allocate memory",
    "Cuda failure 2 'out of memory'",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "EL0004",
    "error code is 207001",
];
/// What launchers, peers and helper processes raise when a rank has died, by the start of its name.
const CONSEQUENT_ERRORS: [&str; 12] = [
    "ChildFailed",
    "Signal",
    "CalledProcess",
    "Process",
    "Dist",
    "Rendezvous",
    "Connection",
    "BrokenPipe",
    "EOF",
    "Timeout",
    "KeyboardInterrupt",
    "SystemExit",
];
/// The same for a general error, by a word of its message in lower case.
const CONSEQUENT_WORDS: [&str; 10] = [
    "connection",
    "socket",
    "timeout",
    "timed out",
    "hccl",
    "nccl",
    "gloo",
    "worker",
    "inner error",
    "distributed job",
];
/// What Python and argparse print when they give up before any traceback.
const START_FAILURES: [&str; 3] = [": can't open file ", ": No module named ", ".py: error: "];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exhaustion {
    /// The device's memory, where the error names it.
    pub device_bytes: Option<u64>,
}

struct Failure {
    /// The last part of the error's name.
    kind: String,
    message: String,
    lines: usize,
}

/// One process's part of a log, as far as a launcher's prefixes tell them apart.
#[derive(Default)]
struct Stream {
    /// Several processes may print theirs at once.
    open_tracebacks: usize,
    failures: Vec<Failure>,
}

pub fn find(log: &str) -> Option<Exhaustion> {
    let mut streams: BTreeMap<&str, Stream> = BTreeMap::new();
    let log = anstream::adapter::strip_str(log).to_string();
    for line in log.lines() {
        let text = without_prefixes(line);
        streams.entry(line[..line.len() - text.len()].trim()).or_default().read(text);
    }
    let causes = streams
        .values()
        .filter_map(|stream| stream.failures.iter().rfind(|failure| !failure.is_consequence()));
    let exhausted: Vec<&Failure> = causes.filter(|failure| failure.is_exhaustion()).collect();
    let device_bytes = exhausted.iter().find_map(|failure| device_bytes(&failure.message));
    (!exhausted.is_empty()).then_some(Exhaustion { device_bytes })
}

impl Stream {
    fn read(&mut self, line: &str) {
        let is_traced = line.starts_with('+');
        // A progress bar leaves its line open, so the traceback may start in the middle of one.
        if line.ends_with(TRACEBACK) && !is_traced {
            self.open_tracebacks += usize::from(!line.starts_with(' '));
            self.close_message();
        } else if let Some(name) = line.strip_prefix(ABORT) {
            self.add(name.trim_end_matches('\''), "");
        } else if let Some((name, message)) = raised_error(line).filter(|_| self.open_tracebacks > 0) {
            self.open_tracebacks -= 1;
            self.add(name, message);
        } else if START_FAILURES.iter().any(|words| line.contains(words)) && !is_traced {
            self.add("", "");
        } else if is_traced {
            self.close_message();
        } else if let Some(failure) = self.failures.last_mut().filter(|failure| failure.lines < MESSAGE_LINES)
        {
            failure.message.push('\n');
            failure.message.push_str(line);
            failure.lines += 1;
        }
    }

    fn add(&mut self, name: &str, message: &str) {
        let kind = name.rsplit(['.', ':']).next().unwrap_or(name).to_owned();
        self.failures.push(Failure { kind, message: message.to_owned(), lines: 0 });
    }

    fn close_message(&mut self) {
        if let Some(failure) = self.failures.last_mut() {
            failure.lines = MESSAGE_LINES;
        }
    }
}

impl Failure {
    fn is_exhaustion(&self) -> bool {
        let mut lines = self.message.lines().map(str::trim_start);
        let first = lines.next().unwrap_or_default();
        // Whatever the script prints after the error follows it too, so a later line must be the runtime's own.
        let goes_on =
            |line: &&str| ["what():", "EL0004", "Cuda failure"].iter().any(|start| line.starts_with(start));
        let mut own_lines = std::iter::once(first).chain(lines.filter(goes_on));
        MEMORY_ERRORS.contains(&self.kind.as_str())
            || GENERAL_ERRORS.contains(&self.kind.as_str())
                && own_lines.any(|line| EXHAUSTED.iter().any(|words| line.contains(words)))
    }

    fn is_consequence(&self) -> bool {
        let message = self.message.to_lowercase();
        let is_general = GENERAL_ERRORS.contains(&self.kind.as_str());
        let follows_a_death = CONSEQUENT_ERRORS.iter().any(|start| self.kind.starts_with(start))
            || is_general && CONSEQUENT_WORDS.iter().any(|word| message.contains(word));
        follows_a_death && !self.is_exhaustion()
    }
}

/// The name and message in a line such as `torch.OutOfMemoryError: …`, with which a traceback ends.
fn raised_error(line: &str) -> Option<(&str, &str)> {
    let (name, message) = line.split_once(':').unwrap_or((line, ""));
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    (is_name && names_error(name)).then_some((name, message))
}

fn names_error(name: &str) -> bool {
    ["Error", "Exception", "Interrupt", "Exit"].iter().any(|ending| name.ends_with(ending))
}

/// Takes off `[rank3]: `, `[default0]:`, `[1,0]<stderr>:`, Slurm's ` 3: ` and pdsh's `node-7: `.
fn without_prefixes(line: &str) -> &str {
    let mut rest = line;
    while let Some((prefix, after)) = rest.split_once(':') {
        let label = prefix.trim_start();
        let is_bracketed = label.starts_with('[') && label.ends_with([']', '>']) && !label.contains(' ');
        let is_word =
            !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let is_number = label.chars().all(|c| c.is_ascii_digit());
        // Python and argparse put their program's name before a message, just as pdsh puts a host's.
        let is_program = label.starts_with("python") || label.ends_with(".py");
        let is_host = prefix == label && !is_program && !names_error(label) && !label.starts_with("EL0");
        if !is_bracketed && !(is_word && (is_number || is_host) && after.starts_with(' ')) {
            break;
        }
        rest = after.strip_prefix(' ').unwrap_or(after);
    }
    rest
}

/// From `NPU 0; 60.97 GiB total capacity` or `has a total capacity of 79.11 GiB`.
fn device_bytes(message: &str) -> Option<u64> {
    let (before, after) = message.split_once(" total capacity")?;
    let size = match after.strip_prefix(" of ") {
        Some(rest) => &rest[..rest.find("iB")? + 2],
        None => before.rsplit(';').next()?,
    };
    parse_size(size).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NPU: &str =
        "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 29.50 GiB total capacity)";
    const LAUNCHER: &str = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ";

    fn raised(prefix: &str, error: &str) -> String {
        let lines = [TRACEBACK, "  File \"pretrain_gpt.py\", line 3, in <module>", "    main()"];
        lines.into_iter().chain(error.lines()).map(|line| format!("{prefix}{line}\n")).collect()
    }

    #[test]
    fn the_trainers_own_error_counts_under_any_launcher() {
        for prefix in
            ["", "[rank3]: ", "[default0]:", "[default0]:[rank0]: ", " 3: ", "node-7: ", "[1,0]<stderr>:"]
        {
            let log = raised(prefix, NPU) + &raised("", LAUNCHER);
            assert_eq!(find(&log), Some(Exhaustion { device_bytes: Some(59 << 29) }), "{log}");
        }
        for log in [
            raised("", "\x1b[1;35mtorch.OutOfMemoryError\x1b[0m: CUDA out of memory."),
            raised("", "MemoryError"),
            raised(
                "",
                "RuntimeError: call aclnnMatmul failed\n[Error]: Failed to apply.\nEL0004: Failed to allocate",
            ),
            raised("", NPU)
                + &raised("", "RuntimeError: Connection closed by peer")
                + &raised("", "EOFError"),
            raised("[rank0]: ", NPU) + &raised("[rank1]: ", "ValueError: a peer sent nothing"),
            format!("loading  40%{}", raised("", NPU)),
            format!("{TRACEBACK}\n{}{NPU}\n", raised("", "EOFError")),
            format!("{ABORT}std::bad_alloc'\n  what():  std::bad_alloc\n"),
            format!("{ABORT}c10::Error'\n  what():  CUDA error: out of memory\n"),
        ] {
            assert!(find(&log).is_some(), "{log}");
        }
    }

    #[test]
    fn the_words_alone_do_not() {
        for log in [
            "+ grep -q 'NPU out of memory' train.log\n".to_owned(),
            format!("{NPU}\ntorch.OutOfMemoryError: if you see this, lower MBS\n"),
            "UserWarning: CUDA out of memory in autotuning, trying a smaller tile\n".to_owned(),
            raised("", "FileNotFoundError: 'notes/NPU out of memory.txt'"),
            raised("", "    except torch.OutOfMemoryError:\nAttributeError: no attribute 'OutOfMemoryError'"),
            raised("", "RuntimeError: shapes differ") + "hint: on NPU out of memory, lower MBS\n",
            // An old log was printed, or the error was caught, and then the job died of something else.
            raised("", NPU) + "python: can't open file 'pretrain.py'\n",
            raised("", NPU) + "pretrain_gpt.py: error: unrecognized arguments: --fast\n",
            raised("node-7: ", NPU) + "node-7: python3: No module named megatron\n",
            raised("", NPU) + &raised("", "RuntimeError: shapes differ") + &raised("", LAUNCHER),
        ] {
            assert_eq!(find(&log), None, "{log}");
        }
    }
}
