//! The shell's own commands.

use anyhow::Result;

use super::environments::names_environment_tool;
use super::state::Flow;
use super::text::{Cell, Text, computed, first_unknown, joined, string};
use super::{SUCCESS, Shell, Status, placeholder};

impl Shell<'_> {
    /// None when `name` is no builtin.
    pub(crate) fn builtin(&mut self, name: &str, arguments: &[Text]) -> Result<Option<Status>> {
        let words: Vec<String> = arguments.iter().map(|word| string(word)).collect();
        let count = words.first().and_then(|word| word.parse::<usize>().ok());
        match name {
            ":" | "true" | "trap" | "ulimit" | "umask" | "shopt" => {}
            "false" => return Ok(Some(Status::Known(false))),
            "test" => return Ok(Some(self.test(arguments))),
            "[" => return Ok(Some(self.test(&arguments[..arguments.len().saturating_sub(1)]))),
            "eval" => return self.eval(joined(arguments)).map(Some),
            "source" | "." => return self.source(arguments).map(Some),
            "exec" if !arguments.is_empty() => {
                let place = self.place;
                self.program(arguments, None)?;
                self.state.flow = Flow::Exit(place);
            }
            "exit" | "return" => {
                self.state.flow = if name == "exit" { Flow::Exit(self.place) } else { Flow::Return };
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
                return Ok(Some(Status::Known(false)));
            }
            "shift" => drop(self.state.arguments.drain(..count.unwrap_or(1))),
            "set" => self.set_options(arguments),
            "unset" => words.iter().try_for_each(|name| self.unset(name))?,
            "let" => {
                let mut last = Ok(0);
                for expression in arguments {
                    last = self.arithmetic(expression)?;
                }
                return Ok(Some(last.map_or_else(Status::Unknown, |value| Status::Known(value != 0))));
            }
            "cd" | "pushd" => {
                let target = arguments.iter().find(|word| !string(word).starts_with('-'));
                self.state.folder = match target {
                    Some(target) => self.absolute(target),
                    None => placeholder(self.unknown("the folder that `cd` goes to")),
                };
            }
            "popd" => self.state.folder = placeholder(self.unknown("the folder that `popd` goes to")),
            "pwd" => self.print_line(self.state.folder.clone()),
            "echo" => self.echo(arguments),
            "printf" => self.printf(arguments),
            "getopts" if self.state.arguments.is_empty() => return Ok(Some(Status::Known(false))),
            "read" | "mapfile" | "readarray" | "getopts" => {
                let unknown = self.unknown(format!("what `{name}` reads"));
                let names = words.iter().map(String::as_str).chain(["REPLY", "OPTARG", "MAPFILE"]);
                for name in names.filter(|word| word.chars().all(|c| c.is_alphanumeric() || c == '_')) {
                    self.forget_array(name, unknown);
                    self.set(name, placeholder(unknown));
                }
                return Ok(Some(Status::Unknown(unknown)));
            }
            _ => return Ok(None),
        }
        Ok(Some(SUCCESS))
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
            self.state.variables.remove(name);
            return Ok(());
        };
        match (self.key(name, index)?, self.state.variables.get_mut(name)) {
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
        }
    }

    fn echo(&mut self, arguments: &[Text]) {
        let is_option = |word: &&Text| matches!(string(word).as_str(), "-n" | "-e" | "-ne" | "-en");
        let (options, words) = arguments.split_at(arguments.iter().take_while(is_option).count());
        let (options, mut line) = (string(&joined(options)), joined(words));
        if options.contains('e') && line.iter().any(|cell| cell.ch == '\\') {
            line = placeholder(self.unknown("the output of `echo -e`"));
        }
        if self.state.output.is_none() {
            self.trace.outputs.push(line);
        } else if options.contains('n') {
            self.print(line);
        } else {
            self.print_line(line);
        }
    }

    fn printf(&mut self, arguments: &[Text]) {
        let (variable, arguments) = match arguments {
            [option, name, rest @ ..] if string(option) == "-v" => (Some(string(name)), rest),
            _ => (None, arguments),
        };
        let text = format(arguments).unwrap_or_else(|| placeholder(self.unknown("the output of `printf`")));
        match variable {
            Some(name) => self.set(&name, text),
            None => self.print(text),
        }
    }

    pub(crate) fn print(&mut self, text: Text) {
        if let Some(output) = &mut self.state.output {
            output.extend(text);
        }
    }

    pub(crate) fn print_line(&mut self, line: Text) {
        self.print([line, computed('\n')].concat());
    }
}

/// `printf` with one argument for each `%s` or `%d`, and no escape but `\n`.
fn format(arguments: &[Text]) -> Option<Text> {
    let (template, values) = arguments.split_first().filter(|(first, _)| !string(first).starts_with('-'))?;
    let (mut cells, mut values, mut text) = (template.iter(), values.iter(), Text::new());
    while let Some(cell) = cells.next() {
        if !matches!(cell.ch, '%' | '\\') {
            text.push(cell.clone());
            continue;
        }
        match (cell.ch, cells.next()?.ch) {
            ('%', 's') => text.extend_from_slice(values.next()?),
            ('%', 'd') => text.extend(computed(super::arithmetic::decimal(&string(values.next()?))?)),
            ('\\', 'n') => text.push(Cell::computed('\n')),
            _ => return None,
        }
    }
    values.next().is_none().then_some(text)
}
