//! The training program's arguments, made harmless by the rules of a trial.

use std::path::Path;

use anyhow::{Result, anyhow};
use profile_agent_core::trainers::{Flag, flag};

use profile_agent_script::{UnknownWord, Word, is_left_out_of_trials, is_log_option, is_output_option};

/// Megatron-LM's trainer gets made-up samples and a made-up tokenizer, so these files need not be here.
const SAMPLES_AND_TOKENIZER: [Flag; 11] = [
    flag::DATA_PATH,
    flag::TRAIN_DATA_PATH,
    flag::VALID_DATA_PATH,
    flag::TEST_DATA_PATH,
    flag::DATA_ARGS_PATH,
    flag::PER_SPLIT_DATA_ARGS_PATH,
    flag::TOKENIZER_TYPE,
    flag::TOKENIZER_NAME_OR_PATH,
    flag::TOKENIZER_MODEL,
    flag::VOCAB_FILE,
    flag::MERGE_FILE,
];
/// Stands for a path that the script leaves empty or unknown, and that a rehearsal does without.
const ABSENT: &str = "absent";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CommandLine(Vec<CommandOption>);

/// An option with the words that follow it. The words before the first option have an empty `flag`.
#[derive(Clone, Debug, PartialEq)]
struct CommandOption {
    flag: String,
    values: Vec<String>,
    /// It is one word, `--flag=value`.
    is_joined: bool,
}

impl CommandLine {
    pub fn harmless(words: Vec<Word>, outputs: &Path, notes: &mut Vec<String>) -> Result<Self> {
        let (mut kept, mut left_out, mut redirected) = (Vec::new(), Vec::new(), Vec::new());
        for (mut option, unknown) in grouped(words) {
            let name = option.name();
            let value = option.values.first().cloned().unwrap_or_default();
            if is_left_out_of_trials(&name) {
                left_out.push(name);
                continue;
            }
            if option.names_samples_or_tokenizer() {
                if unknown.is_some() || value.is_empty() {
                    option.values = vec![ABSENT.into()];
                }
            } else if !value.is_empty() && (is_log_option(&name) || is_output_option(&name, &value)) {
                let place = outputs.join(name.trim_start_matches('-')).to_string_lossy().into_owned();
                // Later words that are not part of a placeholder are the program's operands.
                let replaced = if is_placeholder(&option.values) { option.values.len() } else { 1 };
                option.values.splice(..replaced, [place]);
                redirected.push(name);
            } else if let Some(unknown) = unknown {
                let what =
                    if name.is_empty() { "an argument".into() } else { format!("what follows {name}") };
                return Err(cannot_know(&unknown, &what));
            }
            if is_placeholder(&option.values) {
                option.values = vec![option.values.join(" ")];
            }
            kept.push(option);
        }
        if !left_out.is_empty() {
            notes.push(format!("the job ran without {}", left_out.join(", ")));
        }
        if !redirected.is_empty() {
            notes.push(format!("{} pointed into the rehearsal's folder", redirected.join(", ")));
        }
        Ok(Self(kept))
    }

    pub fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        for CommandOption { flag, values, is_joined } in &self.0 {
            let mut values = values.iter().cloned();
            if *is_joined {
                words.push(format!("{flag}={}", values.next().unwrap_or_default()));
            } else if !flag.is_empty() {
                words.push(flag.clone());
            }
            words.extend(values);
        }
        words
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.0.iter().any(|option| option.is(flag))
    }

    /// The value that counts, which is the last.
    pub fn value(&self, flag: Flag) -> Option<&str> {
        self.0.iter().rfind(|option| option.is(flag))?.values.first().map(String::as_str)
    }

    /// Changes an option's value wherever it is given, and says whether it is.
    pub fn replace(&mut self, flag: Flag, value: &str) -> bool {
        for option in self.0.iter_mut().filter(|option| option.is(flag)) {
            option.values = vec![value.to_owned()];
        }
        self.has(flag)
    }

    /// Whether the program is Megatron-LM's trainer or built on it, and so is given made-up samples.
    pub fn loads_samples(&self) -> bool {
        self.0.iter().any(CommandOption::names_samples_or_tokenizer) && self.has(flag::MICRO_BATCH_SIZE)
    }
}

impl CommandOption {
    fn name(&self) -> String {
        self.flag.replace('_', "-")
    }

    fn is(&self, flag: Flag) -> bool {
        Flag::named(&self.flag).is_some_and(|own| own.usual() == flag.usual())
    }

    fn names_samples_or_tokenizer(&self) -> bool {
        SAMPLES_AND_TOKENIZER.into_iter().any(|flag| self.is(flag))
    }
}

pub fn cannot_know(UnknownWord { place, cause, .. }: &UnknownWord, what: &str) -> anyhow::Error {
    anyhow!("{place}: only running the script would tell {what} ({cause}); supply it with --set NAME=VALUE")
}

/// Each option with its words, and the first of those that is unknown.
fn grouped(words: Vec<Word>) -> Vec<(CommandOption, Option<UnknownWord>)> {
    let mut groups =
        vec![(CommandOption { flag: String::new(), values: Vec::new(), is_joined: false }, None)];
    for word in words {
        let text = word.clone().unwrap_or_else(|unknown| unknown.shown);
        let is_option =
            text.trim_start_matches('-').starts_with(char::is_alphabetic) && text.starts_with('-');
        if is_option {
            let (flag, value) =
                text.split_once('=').map_or((&*text, None), |(flag, value)| (flag, Some(value)));
            let values = value.map(str::to_owned).into_iter().collect();
            groups.push((
                CommandOption { flag: flag.to_owned(), values, is_joined: value.is_some() },
                word.err(),
            ));
        } else if let Some((option, unknown)) = groups.last_mut() {
            option.values.push(text);
            *unknown = unknown.take().or(word.err());
        }
    }
    groups
}

/// MindSpeed-LLM's recipes come with paths such as `your data path`, which the shell splits into words.
fn is_placeholder(values: &[String]) -> bool {
    values.len() > 1 && values[0].eq_ignore_ascii_case("your")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn harmless(line: &str) -> Result<String> {
        let word = |text: &str| match text.contains('…') {
            true => {
                Err(UnknownWord { shown: text.into(), place: "a.sh:3".into(), cause: "a command".into() })
            }
            false => Ok(text.to_owned()),
        };
        let command_line =
            CommandLine::harmless(line.split(' ').map(word).collect(), "/o".as_ref(), &mut Vec::new())?;
        Ok(command_line.words().join("|"))
    }

    #[test]
    fn checkpoints_go_and_outputs_move() {
        let line =
            "a.yaml --save your ckpt path --lr -1e-4 --load=… --tensorboard_dir=tb -o out.pt rest --bf16";
        assert_eq!(
            harmless(line).unwrap(),
            "a.yaml|--lr|-1e-4|--tensorboard_dir=/o/tensorboard-dir|-o|/o/o|rest|--bf16"
        );
    }

    #[test]
    fn data_and_tokenizer_need_not_be_known() {
        let line = "--data-path --tokenizer-name-or-path your tokenizer path --vocab-file …/vocab.json";
        assert_eq!(
            harmless(line).unwrap(),
            "--data-path|absent|--tokenizer-name-or-path|your tokenizer path|--vocab-file|absent"
        );
    }

    #[test]
    fn any_other_unknown_value_is_refused_with_its_line() {
        let error = harmless("--num-layers …").unwrap_err().to_string();
        assert!(error.starts_with("a.sh:3") && error.contains("--num-layers"), "{error}");
    }
}
