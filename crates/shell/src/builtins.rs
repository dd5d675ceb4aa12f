//! The shell's own commands.

use anyhow::Result;

use crate::environments::names_environment_tool;
use crate::escapes::{Escapes, unescaped};
use crate::printf::formatted;
use crate::shell::Shell;
use crate::state::Flow;
use crate::status::{FAILURE, SUCCESS, Status};
use crate::text::{Cell, Text, computed, first_unknown, joined, placeholder, string};

impl Shell<'_> {
    /// None when `name` is no builtin.
    pub(crate) fn builtin(&mut self, name: &str, arguments: &[Text]) -> Result<Option<Status>> {
        let words: Vec<String> = arguments.iter().map(|word| string(word)).collect();
        let count = words.first().and_then(|word| word.parse::<usize>().ok());
        match name {
            ":" | "true" | "trap" | "ulimit" | "umask" => {}
            "shopt" => self.set_shell_options(&words),
            "false" => return Ok(Some(FAILURE)),
            "test" => return Ok(Some(self.test(arguments))),
            "[" => return Ok(Some(self.test(&arguments[..arguments.len().saturating_sub(1)]))),
            "eval" => return self.eval(joined(arguments)).map(Some),
            "source" | "." => return self.source(arguments).map(Some),
            "exec" if !arguments.is_empty() => {
                let place = self.place;
                self.program(arguments)?;
                self.state.flow = Flow::Exit(place);
            }
            "exit" | "return" => {
                self.state.flow = if name == "exit" { Flow::Exit(self.place) } else { Flow::Return };
                self.state.last_code = count;
                return Ok(Some(match arguments.first().and_then(|code| first_unknown(code)) {
                    Some(unknown) => Status::Unknown(unknown),
                    None => count
                        .map(|code| Status::Known(code == 0))
                        .or(self.state.last_status)
                        .unwrap_or(SUCCESS),
                }));
            }
            "break" => self.state.flow = Flow::Break(count.unwrap_or(1).max(1)),
            "continue" => self.state.flow = Flow::Continue(count.unwrap_or(1).max(1)),
            "shift" if count.unwrap_or(1) > self.state.arguments.len() => {
                return Ok(Some(FAILURE));
            }
            "shift" => drop(self.state.arguments.drain(..count.unwrap_or(1))),
            "set" => self.set_options(arguments),
            "unset" if words.first().is_some_and(|option| option == "-f") => {
                self.state.functions.retain(|name, _| !words.contains(name));
            }
            "unset" => words.iter().try_for_each(|name| self.unset(name))?,
            "let" => {
                let mut last = Ok(0);
                for expression in arguments {
                    last = self.arithmetic(expression)?;
                }
                return Ok(Some(last.map_or_else(Status::Unknown, |value| Status::Known(value != 0))));
            }
            "cd" => self.change_folder(arguments),
            "pushd" => {
                self.state.pushed_folders.push(self.state.folder.clone());
                self.change_folder(arguments);
            }
            "popd" => {
                let pushed = self.state.pushed_folders.pop().filter(|_| arguments.is_empty());
                self.state.folder =
                    pushed.unwrap_or_else(|| placeholder(self.unknown("the folder that `popd` goes to")));
            }
            "pwd" => self.print_line(self.state.folder.clone()),
            "echo" => self.echo(arguments),
            "printf" => self.printf(arguments),
            "getopts" => return Ok(Some(self.getopts(arguments))),
            "read" => return Ok(Some(self.read(arguments))),
            "mapfile" | "readarray" => return Ok(Some(self.mapfile(name, arguments))),
            _ => return Ok(None),
        }
        Ok(Some(SUCCESS))
    }

    fn change_folder(&mut self, arguments: &[Text]) {
        let goes_back = arguments.last().is_some_and(|word| string(word) == "-");
        let target = if goes_back {
            self.element("OLDPWD", "0")
        } else {
            arguments.iter().find(|word| !string(word).starts_with('-')).map(|path| self.absolute(path))
        };
        let target = target.unwrap_or_else(|| placeholder(self.unknown("the folder that `cd` goes to")));
        let left = std::mem::replace(&mut self.state.folder, target);
        self.set("OLDPWD", left);
    }

    fn eval(&mut self, code: Text) -> Result<Status> {
        let Some(unknown) = code.first().and_then(Cell::unknown).filter(|_| code.len() == 1) else {
            return self.run_new_code(code);
        };
        let cause = &self.trace.unknowns[unknown].cause;
        if !names_environment_tool(cause) {
            self.skip_code(format!("the code that `eval` takes from {cause}"));
        }
        Ok(Status::Unknown(unknown))
    }

    fn unset(&mut self, name: &str) -> Result<()> {
        let Some((name, index)) = name.strip_suffix(']').and_then(|name| name.split_once('[')) else {
            let target = self.state.target(name);
            self.state.variables.remove(&target);
            return Ok(());
        };
        let target = self.state.target(name);
        match (self.key(name, index)?, self.state.variables.get_mut(&target)) {
            (Ok(key), Some(variable)) => {
                std::sync::Arc::make_mut(&mut variable.elements).retain(|(k, _)| *k != key)
            }
            (Err(unknown), _) => self.forget_array(name, unknown),
            _ => {}
        }
        Ok(())
    }

    fn set_options(&mut self, arguments: &[Text]) {
        let mut rest = arguments;
        while let [first, others @ ..] = rest {
            let option = string(first);
            if option == "--" || !option.starts_with(['-', '+']) {
                self.state.arguments = if option == "--" { others } else { rest }.to_vec();
                return;
            }
            let long = others.first().filter(|_| option.ends_with('o')).map(|name| string(name));
            rest = &others[usize::from(long.is_some())..];
            if option.contains('u') || long.as_deref() == Some("nounset") {
                self.state.unset_is_error = option.starts_with('-');
            }
            if option.contains('a') || long.as_deref() == Some("allexport") {
                self.state.export_all = option.starts_with('-');
            }
            if long.as_deref() == Some("pipefail") {
                self.state.pipe_fails = option.starts_with('-');
            }
        }
    }

    fn set_shell_options(&mut self, words: &[String]) {
        let [switch, names @ ..] = words else { return };
        if switch != "-s" && switch != "-u" {
            return;
        }
        for name in names {
            match name.as_str() {
                "nocasematch" => self.state.ignores_case = switch == "-s",
                "lastpipe" => self.state.runs_last_of_pipe = switch == "-s",
                _ => {}
            }
        }
    }

    fn echo(&mut self, arguments: &[Text]) {
        let is_option = |word: &&Text| matches!(string(word).as_str(), "-n" | "-e" | "-ne" | "-en");
        let (options, words) = arguments.split_at(arguments.iter().take_while(is_option).count());
        let options = string(&joined(options));
        let mut line = joined(words);
        if options.contains('e') {
            let plain = unescaped(&line, Escapes::Echo);
            line = plain.unwrap_or_else(|| placeholder(self.unknown("the output of `echo -e`")));
        }
        self.trace.outputs.push(line.clone());
        if options.contains('n') { self.print(line) } else { self.print_line(line) }
    }

    fn printf(&mut self, arguments: &[Text]) {
        let (variable, arguments) = match arguments {
            [option, name, rest @ ..] if string(option) == "-v" => (Some(string(name)), rest),
            _ => (None, arguments),
        };
        let text = match arguments {
            [end_of_options, format, values @ ..] if string(end_of_options) == "--" => {
                formatted(format, values)
            }
            [format, values @ ..] if !string(format).starts_with('-') => formatted(format, values),
            _ => None,
        };
        let text = text.unwrap_or_else(|| placeholder(self.unknown("the output of `printf`")));
        self.expanded += text.len();
        match variable {
            Some(name) => self.set(&name, text),
            None => self.print(text),
        }
    }

    pub(crate) fn print(&mut self, text: Text) {
        if let Some(output) = &mut self.state.output {
            self.expanded += text.len();
            output.extend(text);
        }
    }

    pub(crate) fn print_line(&mut self, line: Text) {
        self.print([line, computed('\n')].concat());
    }
}
