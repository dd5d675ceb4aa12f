//! The table of the operands that exist, by their handles.

use super::Operand;

/// The low half of every handle; the high half is its index. A `bool` or an `int` passed on the stack
/// overwrites only the low bytes of its slot, so it cannot revive a handle that the slot held before.
const HANDLE_MARK: usize = 0xa5c3_e7d8;

struct Entry {
    operand: Operand,
    /// A list owns the handles that it was made from.
    members: Vec<usize>,
}

#[derive(Default)]
pub struct Handles {
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
}

fn index(handle: usize) -> Option<usize> {
    (handle as u32 as usize == HANDLE_MARK).then_some(handle >> 32)
}

impl Handles {
    /// What a word of an operator's arguments stands for.
    pub fn operand(&self, word: usize) -> Operand {
        let entry = index(word).and_then(|index| self.entries.get(index)?.as_ref());
        entry.map_or(Operand::Word(word), |entry| entry.operand.clone())
    }

    pub fn replace(&mut self, handle: usize, operand: Operand) {
        if let Some(entry) = index(handle).and_then(|index| self.entries.get_mut(index)?.as_mut()) {
            entry.operand = operand;
        }
    }

    pub fn add(&mut self, operand: Operand, members: &[usize]) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.entries[index] = Some(Entry { operand, members: members.to_vec() });
        index << 32 | HANDLE_MARK
    }

    pub fn remove(&mut self, handle: usize) {
        let Some(index) = index(handle) else { return };
        if let Some(entry) = self.entries.get_mut(index).and_then(Option::take) {
            self.vacant.push(index);
            entry.members.into_iter().for_each(|member| self.remove(member));
        }
    }
}
