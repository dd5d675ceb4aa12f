//! The expressions of `awk`, of which those of `bc` and `expr` are a part.

/// Whole numbers up to here are exact in a double.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;
const MAX_DEPTH: usize = 32;
/// The significant digits that awk prints of a fraction.
const PRINTED_DIGITS: usize = 6;
/// Awk prints a fraction outside this range with an exponent.
const PLAIN_FRACTIONS: std::ops::Range<f64> = 1e-4..1e5;

#[derive(Clone, Copy, PartialEq)]
pub enum Division {
    Whole,
    Exact,
}

#[derive(Clone)]
pub enum Value {
    Number(f64),
    Text(String),
}

impl Value {
    /// None for text that is more than a number, of which awk would take the start.
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Text(text) if text.is_empty() => Some(0.0),
            Self::Text(text) => text.trim().parse().ok().filter(|number: &f64| number.is_finite()),
        }
    }

    pub fn text(&self) -> Option<String> {
        match *self {
            Self::Text(ref text) => Some(text.clone()),
            Self::Number(number) if number.fract() == 0.0 => Some((number as i64).to_string()),
            Self::Number(number) if PLAIN_FRACTIONS.contains(&number.abs()) => {
                Some(format!("{number:.*e}", PRINTED_DIGITS - 1).parse::<f64>().ok()?.to_string())
            }
            Self::Number(_) => None,
        }
    }
}

/// Evaluates text while it reads it, with one method for each level of precedence.
pub struct Formula<'a> {
    rest: &'a str,
    division: Division,
    /// Gives a variable by its name, and a field as `$2`.
    variable: &'a dyn Fn(&str) -> Option<Value>,
    depth: usize,
}

impl<'a> Formula<'a> {
    pub fn new(text: &'a str, division: Division, variable: &'a dyn Fn(&str) -> Option<Value>) -> Self {
        Self { rest: text, division, variable, depth: 0 }
    }

    pub fn is_finished(&self) -> bool {
        self.rest.trim().is_empty()
    }

    /// Passes over `token` if that comes next.
    pub fn take(&mut self, token: &str) -> bool {
        let after = self.rest.trim_start().strip_prefix(token);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn take_any(&mut self, tokens: &[&'static str]) -> Option<&'static str> {
        tokens.iter().copied().find(|token| self.take(token))
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    pub fn comparison(&mut self) -> Option<Value> {
        let left = self.concatenation()?;
        let Some(operator) = self.take_any(&["==", "!=", "<=", ">=", "<", ">"]) else { return Some(left) };
        let right = self.concatenation()?;
        let order = match (left.number(), right.number()) {
            (Some(left), Some(right)) => left.partial_cmp(&right)?,
            // The order of text depends on the locale, and its equality does not.
            _ if matches!(operator, "==" | "!=") => left.text()?.cmp(&right.text()?),
            _ => return None,
        };
        let holds = match operator {
            "==" => order.is_eq(),
            "!=" => order.is_ne(),
            "<=" => order.is_le(),
            ">=" => order.is_ge(),
            "<" => order.is_lt(),
            _ => order.is_gt(),
        };
        Some(Value::Number(holds.into()))
    }

    /// Awk joins values that stand side by side.
    pub fn concatenation(&mut self) -> Option<Value> {
        let mut value = self.sum()?;
        let starts_value = |c: char| c.is_alphanumeric() || matches!(c, '"' | '$' | '(');
        while self.division == Division::Exact && self.rest.trim_start().starts_with(starts_value) {
            value = Value::Text(value.text()? + &self.sum()?.text()?);
        }
        Some(value)
    }

    fn sum(&mut self) -> Option<Value> {
        let mut value = self.product()?;
        while let Some(operator) = self.take_any(&["+", "-"]) {
            let (left, right) = (value.number()?, self.product()?.number()?);
            value = exact(if operator == "+" { left + right } else { left - right })?;
        }
        Some(value)
    }

    fn product(&mut self) -> Option<Value> {
        let mut value = self.power()?;
        while let Some(operator) = self.take_any(&["*", "/", "%"]) {
            let (left, right) = (value.number()?, self.power()?.number()?);
            value = exact(match (operator, self.division) {
                ("*", _) => left * right,
                ("/", Division::Exact) => left / right,
                ("/", Division::Whole) => (left - left % right) / right,
                _ => left % right,
            })?;
        }
        Some(value)
    }

    fn power(&mut self) -> Option<Value> {
        let base = self.operand()?;
        if !self.take("^") {
            return Some(base);
        }
        // Awk and bc disagree on whether a sign or a power binds first.
        let (base, exponent) = (base.number()?, self.operand()?.number()?);
        exact(base.powf(exponent)).filter(|_| base >= 0.0 && exponent >= 0.0)
    }

    fn operand(&mut self) -> Option<Value> {
        if self.depth == MAX_DEPTH || self.take_any(&["++", "--"]).is_some() {
            return None;
        }
        self.depth += 1;
        let value = match self.take_any(&["(", "-", "$", "\""]) {
            Some("(") => self.comparison().filter(|_| self.take(")")),
            Some("-") => exact(-self.operand()?.number()?),
            Some("$") => {
                let field = self.operand()?.text()?;
                (self.variable)(&format!("${field}"))
            }
            Some(_) => {
                let text = self.take_while(|c| c != '"').replace("\\n", "\n").replace("\\t", "\t");
                (self.take("\"") && !text.contains('\\')).then_some(Value::Text(text))
            }
            None => self.number_or_name(),
        };
        self.depth -= 1;
        value
    }

    fn number_or_name(&mut self) -> Option<Value> {
        self.rest = self.rest.trim_start();
        let word = self.take_while(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.'));
        if word.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            let has_negative_exponent = word.ends_with(['e', 'E']) && self.take("-");
            let exponent = if has_negative_exponent {
                format!("-{}", self.take_while(|c| c.is_ascii_digit()))
            } else {
                String::new()
            };
            return exact(format!("{word}{exponent}").parse().ok()?);
        }
        match word {
            "int" => exact(self.operand()?.number()?.trunc()),
            "toupper" => Some(Value::Text(self.operand()?.text()?.to_uppercase())),
            "tolower" => Some(Value::Text(self.operand()?.text()?.to_lowercase())),
            _ => (self.variable)(word),
        }
    }
}

fn exact(number: f64) -> Option<Value> {
    (number.abs() <= LARGEST_EXACT).then_some(Value::Number(number))
}
