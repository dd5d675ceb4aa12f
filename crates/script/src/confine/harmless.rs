//! The commands that are known to change no file and to signal no process. A trial runs no others.

use profile_agent_shell::is_placeholder;

/// The shell's own commands that change nothing but the shell.
const BUILTINS: &str = ": true false test [ echo printf pwd cd pushd popd dirs export local declare typeset \
    readonly unset set shift shopt let read mapfile readarray getopts return exit break continue wait \
    ulimit umask type jobs disown caller times unalias";
/// Programs that only read, print or make something new, whatever their arguments.
const PROGRAMS: &str = "basename dirname realpath readlink cat head wc cut tr grep egrep fgrep paste seq expr \
    bc ls stat du df free nproc uname arch whoami id logname printenv which whereis lscpu lspci getconf \
    getent md5sum sha1sum sha256sum cksum rev tac nl column fold jq pgrep pidof ps netstat sleep mktemp \
    mkdir cmp diff od tput ts uuidgen envsubst squeue sinfo sacct deactivate workon";
/// Programs that are harmless with these first arguments.
const SUBCOMMANDS: [(&str, &str); 8] = [
    ("conda mamba micromamba", "activate deactivate info list shell.bash shell.posix --version"),
    ("module ml", "load add unload rm purge use swap switch list reset restore avail"),
    ("pyenv", "init shell activate deactivate root prefix which"),
    ("spack", "load unload location"),
    ("scontrol", "show"),
    ("npu-smi", "info"),
    ("git", "rev-parse rev-list"),
    ("pip pip3", "list show freeze --version"),
];
const SYSTEM_FOLDERS: [&str; 5] = ["/bin", "/usr/bin", "/sbin", "/usr/sbin", "/usr/local/bin"];

fn lists(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

pub fn is_builtin(name: &str) -> bool {
    lists(BUILTINS, name)
}

/// The program that a word names. A `cat` in any folder but the system's may be anything, so it keeps its path.
pub fn program_name(word: &str) -> &str {
    match word.rsplit_once('/') {
        Some((folder, name)) if SYSTEM_FOLDERS.contains(&folder) => name,
        Some((_, name @ ("conda" | "mamba" | "micromamba" | "npu-smi" | "hccn_tool"))) => name,
        _ => word,
    }
}

pub fn is_harmless(words: &[String]) -> bool {
    let [name, arguments @ ..] = words else { return true };
    let name = program_name(name);
    let first = arguments.first().map_or("", String::as_str);
    let has_subcommand =
        |(names, subcommands): &(&str, &str)| lists(names, name) && lists(subcommands, first);
    if is_builtin(name) || lists(PROGRAMS, name) {
        return true;
    }
    if SUBCOMMANDS.iter().any(has_subcommand) {
        // git and pip can be told to write a file, and `npu-smi info watch` never ends.
        let writes = |word: &String| word.starts_with("--output") || word.starts_with("--log");
        return !arguments.iter().any(|word| writes(word) || word == "watch");
    }
    let operands: Vec<&str> =
        arguments.iter().map(String::as_str).filter(|word| !word.starts_with('-')).collect();
    let starts_none =
        |starts: &[&str]| !arguments.iter().any(|word| starts.iter().any(|s| word.starts_with(s)));
    match name {
        "exec" => arguments.is_empty(),
        "command" | "builtin" => ["-v", "-V"].contains(&first) || is_harmless(arguments),
        "hash" => !has_letter(arguments, "p"),
        "micromamba" | "mamba" => operands.starts_with(&["shell", "hook"]),
        "env" => arguments.is_empty(),
        "xargs" => operands.iter().all(|word| *word == "echo" || word.parse::<u32>().is_ok()),
        "tail" => !has_letter(arguments, "fF") && starts_none(&["--f"]),
        "sort" | "shuf" => !has_letter(arguments, "o") && starts_none(&["--o", "--co"]),
        "ss" => !has_letter(arguments, "KD") && starts_none(&["--k", "--di"]),
        "uniq" | "ifconfig" => operands.len() <= 1,
        "hostname" => operands.is_empty() && !has_letter(arguments, "Fb") && starts_none(&["--fi", "--b"]),
        "date" => prints_date(arguments),
        "ip" => {
            operands.get(1).is_none_or(|verb| lists("show list get ls sh", verb)) && starts_none(&["-ba"])
        }
        "find" => starts_none(&["-delete", "-exec", "-ok", "-fprint", "-fls"]),
        "awk" | "gawk" | "mawk" => awk_only_prints(arguments),
        "sed" => Sed::parse(arguments).is_some_and(|sed| !sed.is_in_place),
        "nvidia-smi" => arguments.iter().all(|word| is_gpu_query(word)),
        "hccn_tool" => arguments.iter().any(|word| word == "-g"),
        _ => is_python(name) && ["--version", "-V"].contains(&first),
    }
}

/// Which argument of a command is the one file that it writes, for the commands with which scripts
/// make a configuration file from a template.
pub fn written_argument(words: &[String]) -> Option<usize> {
    let [name, arguments @ ..] = words else { return None };
    let operands = arguments.iter().filter(|word| !word.starts_with('-')).count();
    let has_plain_options = arguments.iter().all(|word| !word.starts_with('-') || lists("-f -p -v", word));
    let writes_last = match program_name(name) {
        "cp" => operands == 2 && has_plain_options,
        "touch" => arguments.len() == 1,
        "sed" => Sed::parse(arguments).is_some_and(|sed| sed.is_in_place && sed.files == 1),
        _ => false,
    };
    (writes_last && !words[arguments.len()].starts_with('-')).then_some(arguments.len())
}

fn is_python(name: &str) -> bool {
    name.strip_prefix("python").is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
}

/// Whether a group of short options, such as `-nf`, has one of these letters.
fn has_letter(arguments: &[String], letters: &str) -> bool {
    let mut groups = arguments.iter().filter(|word| word.starts_with('-') && !word.starts_with("--"));
    groups.any(|group| group.contains(|c| letters.contains(c)))
}

/// With any other operand than a format, `date` sets the clock.
fn prints_date(arguments: &[String]) -> bool {
    let mut rest = arguments.iter();
    while let Some(word) = rest.next() {
        if lists("-d --date -r", word) {
            rest.next();
        } else if !["+", "-u", "-I", "-R", "--date=", "--iso", "--rfc", "--utc"]
            .iter()
            .any(|s| word.starts_with(s))
        {
            return false;
        }
    }
    true
}

fn is_gpu_query(word: &str) -> bool {
    lists("-L --list-gpus -q -i topo -m", word)
        || ["--query", "--format", "--id"].iter().any(|start| word.starts_with(start))
        || word.parse::<u32>().is_ok()
}

/// An awk program writes with `print >`, and starts programs with `system` or a pipe.
fn awk_only_prints(arguments: &[String]) -> bool {
    let mut rest = arguments.iter();
    while let Some(word) = rest.next() {
        if word == "-F" || word == "-v" {
            rest.next();
        } else if !word.starts_with("-F") && !word.starts_with("-v") {
            let redirects = word.split_once("print").is_some_and(|(_, after)| after.contains('>'));
            let starts_program = word.contains("system") || word.replace("||", "").contains(['|', '@']);
            let is_hidden = word.starts_with('-') || word.starts_with(is_placeholder);
            return !redirects && !starts_program && !is_hidden && rest.all(|word| !word.starts_with('-'));
        }
    }
    false
}

/// A call of `sed` whose scripts only change the text that passes through.
struct Sed {
    is_in_place: bool,
    files: usize,
}

impl Sed {
    fn parse(arguments: &[String]) -> Option<Self> {
        let mut scripts = Vec::new();
        let mut operands = Vec::new();
        let mut is_in_place = false;
        let mut rest = arguments.iter();
        while let Some(word) = rest.next() {
            match word.strip_prefix('-') {
                None => operands.push(word),
                Some("-in-place") => is_in_place = true,
                Some(letters) => {
                    let (switches, takes_script) =
                        letters.strip_suffix('e').map_or((letters, false), |s| (s, true));
                    // Whatever follows `-i` in one word is the ending of a backup file.
                    let plain = switches.strip_suffix('i').filter(|_| !takes_script);
                    is_in_place |= plain.is_some();
                    if !plain.unwrap_or(switches).chars().all(|c| "nErsuz".contains(c)) {
                        return None;
                    }
                    if takes_script {
                        scripts.push(rest.next()?);
                    }
                }
            }
        }
        if scripts.is_empty() && !operands.is_empty() {
            scripts.push(operands.remove(0));
        }
        let only_edits = scripts.iter().all(|script| sed_only_edits(script).is_some());
        only_edits.then_some(Self { is_in_place, files: operands.len() })
    }
}

/// None for a script with a command that writes a file or runs a program, or with one that is unknown.
fn sed_only_edits(script: &str) -> Option<()> {
    let mut rest = script.chars();
    let skip_past = |rest: &mut std::str::Chars, delimiter: char| loop {
        match rest.next()? {
            '\\' => drop(rest.next()),
            c if c == delimiter => return Some(()),
            _ => {}
        }
    };
    if script.chars().all(is_placeholder) {
        return None;
    }
    while let Some(c) = rest.next() {
        match c {
            '/' => skip_past(&mut rest, '/')?,
            's' | 'y' => {
                let delimiter = rest.next()?;
                skip_past(&mut rest, delimiter)?;
                skip_past(&mut rest, delimiter)?;
                let flags: String = rest.by_ref().take_while(|c| !";\n}".contains(*c)).collect();
                flags.chars().all(|c| c.is_ascii_digit() || "gpiImM ".contains(c)).then_some(())?;
            }
            // These take the rest of the line as text.
            'a' | 'i' | 'c' => drop(rest.find(|c| *c == '\n')),
            _ if c.is_ascii_digit() || c.is_whitespace() || is_placeholder(c) => {}
            _ => "$,~+!;{}=pPdDqQnNgGhHxI".contains(c).then_some(())?,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(command: &str) -> Vec<String> {
        shlex::split(command).unwrap()
    }

    #[test]
    fn a_program_is_harmless_only_with_arguments_that_are() {
        for (harmless, harmful) in [
            ("sed -n '2,$p;s/a;w b/c/g' f", "sed 's/a/b/w f'"),
            ("sed -e s/a/b/ -e /x/d f", "sed -ni s/a/b/ f"),
            ("sed -E s#a#b#", "sed -i.bak s/a/b/ f"),
            ("sed 1d", "sed '1e rm x'"),
            ("awk -F '|' 'NR>1 || a {print $1}'", "awk '{print $1 > \"f\"}'"),
            ("awk -v n=1 '{print n}'", "awk 'BEGIN {system(\"rm x\")}'"),
            ("awk 1 f", "awk -i inplace 1 f"),
            ("sort -un f", "sort -uo f f"),
            ("uniq -c f", "uniq f g"),
            ("find . -name x", "find . -name x -delete"),
            ("xargs -n 1", "xargs rm"),
            ("tail -n 1 f", "tail -f f"),
            ("date -d yesterday +%s", "date -s 12:00"),
            ("hostname -I", "hostname other"),
            ("ip -4 addr show eth0", "ip link set eth0 down"),
            ("nvidia-smi -L", "nvidia-smi --gpu-reset"),
            ("npu-smi info -l", "npu-smi set -t reset"),
            ("/opt/conda/bin/conda activate x", "conda install x"),
            ("command -v rm", "command rm x"),
            ("/usr/bin/cat f", "tools/cat f"),
            ("python3 --version", "python3 -c pass"),
            ("git rev-parse HEAD", "git checkout ."),
            ("pip list", "pip list --log pip.log"),
        ] {
            assert!(is_harmless(&words(harmless)), "{harmless}");
            assert!(!is_harmless(&words(harmful)), "{harmful}");
        }
    }
}
