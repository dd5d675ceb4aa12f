//! `$((...))`, with bash's wrapping 64-bit integers.

use anyhow::Result;
use brush_parser::ast::{
    ArithmeticExpr as Expr, ArithmeticTarget, BinaryOperator as Binary, UnaryAssignmentOperator as Step,
    UnaryOperator as Unary,
};

use crate::shell::Shell;
use crate::text::{Cell, Text, computed, first_unknown, placeholder, string};
use crate::words::flatten;

/// How the name of the variable starts that stands for an unknown.
const UNKNOWN_PREFIX: &str = "__unknown_";

/// A number, or the unknown that hides it.
pub type Number = Result<i64, usize>;

impl Shell<'_> {
    pub(crate) fn arithmetic_text(&mut self, expression: &[Cell]) -> Result<Text> {
        Ok(self.arithmetic(expression)?.map_or_else(placeholder, computed))
    }

    pub(crate) fn arithmetic(&mut self, expression: &[Cell]) -> Result<Number> {
        let text = flatten(self.expand(expression, true)?);
        let number = self.calculate(&text)?;
        Ok(number.map_err(|unknown| self.derived(unknown)))
    }

    fn calculate(&mut self, text: &[Cell]) -> Result<Number> {
        // An unknown is spelled as a variable, so that the rest still assigns and is still read.
        let spell =
            |cell: &Cell| cell.unknown().map_or(cell.ch.to_string(), |id| format!("{UNKNOWN_PREFIX}{id}"));
        let code: String = text.iter().map(spell).collect();
        if code.trim().is_empty() {
            return Ok(Ok(0));
        }
        match brush_parser::arithmetic::parse(code.trim()) {
            Ok(expression) => self.nested(|shell| shell.evaluate(&expression)),
            Err(_) => Ok(Err(first_unknown(text).unwrap_or_else(|| {
                self.unknown(format!("the arithmetic `{}`, which is not valid", string(text).trim()))
            }))),
        }
    }

    fn evaluate(&mut self, expression: &Expr) -> Result<Number> {
        Ok(match expression {
            Expr::Literal(value) => Ok(*value),
            Expr::Reference(target) => self.load(target)?,
            Expr::UnaryOp(operator, operand) => self.evaluate(operand)?.map(|value| match operator {
                Unary::UnaryPlus => value,
                Unary::UnaryMinus => value.wrapping_neg(),
                Unary::BitwiseNot => !value,
                Unary::LogicalNot => i64::from(value == 0),
            }),
            Expr::BinaryOp(operator, left, right) => match (operator, self.evaluate(left)?) {
                (Binary::LogicalAnd, Ok(0)) => Ok(0),
                (Binary::LogicalOr, Ok(left)) if left != 0 => Ok(1),
                (_, left) => self.combine(*operator, left, right)?,
            },
            Expr::Conditional(condition, then, otherwise) => match self.evaluate(condition)? {
                Ok(value) => self.evaluate(if value != 0 { then } else { otherwise })?,
                Err(unknown) => self.evaluate(then)?.and(self.evaluate(otherwise)?).and(Err(unknown)),
            },
            Expr::Assignment(target, value) => {
                let value = self.evaluate(value)?;
                self.store(target, value)?
            }
            Expr::BinaryAssignment(operator, target, right) => {
                let left = self.load(target)?;
                let value = self.combine(*operator, left, right)?;
                self.store(target, value)?
            }
            Expr::UnaryAssignment(step, target) => {
                let old = self.load(target)?;
                let change =
                    if matches!(step, Step::PrefixIncrement | Step::PostfixIncrement) { 1 } else { -1 };
                let new = self.store(target, old.map(|value| value.wrapping_add(change)))?;
                if matches!(step, Step::PrefixIncrement | Step::PrefixDecrement) { new } else { old }
            }
        })
    }

    fn combine(&mut self, operator: Binary, left: Number, right: &Expr) -> Result<Number> {
        let (left, right) = match (left, self.evaluate(right)?) {
            (Ok(left), Ok(right)) => (left, right),
            (Err(unknown), _) | (_, Err(unknown)) => return Ok(Err(unknown)),
        };
        Ok(Ok(match operator {
            Binary::Divide | Binary::Modulo if right == 0 => {
                return Ok(Err(self.unknown("a division by zero")));
            }
            Binary::Power if right < 0 => return Ok(Err(self.unknown("a negative exponent"))),
            Binary::Power => left.wrapping_pow(right as u32),
            Binary::Multiply => left.wrapping_mul(right),
            Binary::Divide => left.wrapping_div(right),
            Binary::Modulo => left.wrapping_rem(right),
            Binary::Comma => right,
            Binary::Add => left.wrapping_add(right),
            Binary::Subtract => left.wrapping_sub(right),
            Binary::ShiftLeft => left.wrapping_shl(right as u32),
            Binary::ShiftRight => left.wrapping_shr(right as u32),
            Binary::LessThan => i64::from(left < right),
            Binary::LessThanOrEqualTo => i64::from(left <= right),
            Binary::GreaterThan => i64::from(left > right),
            Binary::GreaterThanOrEqualTo => i64::from(left >= right),
            Binary::Equals => i64::from(left == right),
            Binary::NotEquals => i64::from(left != right),
            Binary::BitwiseAnd => left & right,
            Binary::BitwiseXor => left ^ right,
            Binary::BitwiseOr => left | right,
            Binary::LogicalAnd => i64::from(left != 0 && right != 0),
            Binary::LogicalOr => i64::from(left != 0 || right != 0),
        }))
    }

    fn address<'t>(&mut self, target: &'t ArithmeticTarget) -> Result<(&'t str, Result<String, usize>)> {
        Ok(match target {
            ArithmeticTarget::Variable(name) => (name, Ok("0".into())),
            ArithmeticTarget::ArrayElement(name, index) => (name, self.key(name, &index.to_string())?),
        })
    }

    fn load(&mut self, target: &ArithmeticTarget) -> Result<Number> {
        let (name, key) = self.address(target)?;
        if let Some((_, id)) = name.rsplit_once(UNKNOWN_PREFIX) {
            let id = id.parse().ok().filter(|id| *id < self.trace.unknowns.len());
            return Ok(Err(id.unwrap_or_else(|| self.unknown("a number with an unknown part"))));
        }
        match key {
            Ok(key) => {
                let text = self.element(name, &key).unwrap_or_default();
                self.calculate(&text)
            }
            Err(unknown) => Ok(Err(unknown)),
        }
    }

    fn store(&mut self, target: &ArithmeticTarget, value: Number) -> Result<Number> {
        let text = value.map_or_else(|unknown| placeholder(self.derived(unknown)), computed);
        match self.address(target)? {
            (name, Ok(key)) => self.set_element(name, &key, text),
            (name, Err(unknown)) => self.forget_array(name, unknown),
        }
        Ok(value)
    }
}
