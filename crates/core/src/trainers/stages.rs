//! How layers are spread over pipeline stages, in each of the ways that flags can say it.

use std::collections::BTreeSet;

use super::table::{Flag, flag};
use crate::job::{Arguments, Layout, MAX_LAYERS, even_split};

#[derive(Clone, Debug, PartialEq)]
pub struct Stages {
    /// Real layers, without the no-op ones.
    pub layers: Option<u32>,
    pub pp: u32,
    pub vpp: u32,
    /// Real layers on each stage; empty when no flag makes the stages uneven.
    pub list: Vec<u32>,
    /// Positions of the no-op layers.
    pub noop: BTreeSet<u32>,
}

impl Stages {
    /// The error is the flag that cannot be understood.
    pub fn read(arguments: &Arguments) -> Result<Self, Flag> {
        let count = |name: Flag| match arguments.value(name) {
            Some(_) => arguments.count(name).filter(|count| *count <= MAX_LAYERS).map(Some).ok_or(name),
            None => Ok(None),
        };
        let numbers = |name: Flag| -> Result<Vec<u32>, Flag> {
            let items = arguments.value(name).into_iter().flat_map(|list| list.split([',', ' ']));
            let layers = |item: &str| item.parse().ok().filter(|layers| *layers <= MAX_LAYERS).ok_or(name);
            items.filter(|item| !item.is_empty()).map(layers).collect()
        };
        let (total, pp) = (
            count(flag::NUM_LAYERS)?.or(count(flag::ENCODER_NUM_LAYERS)?),
            count(flag::PIPELINE_MODEL_PARALLEL_SIZE)?.unwrap_or(1).max(1),
        );
        let noop = BTreeSet::from_iter(numbers(flag::NOOP_LAYERS)?);
        if noop.last().is_some_and(|last| total.is_none_or(|total| *last >= total)) {
            return Err(flag::NOOP_LAYERS);
        }
        let (embedding, loss) = (
            u32::from(arguments.has(flag::ACCOUNT_FOR_EMBEDDING_IN_PIPELINE_SPLIT)),
            u32::from(arguments.has(flag::ACCOUNT_FOR_LOSS_IN_PIPELINE_SPLIT)),
        );
        let slots = total.unwrap_or(0) + embedding + loss;
        let chunks = count(flag::NUM_LAYERS_PER_VIRTUAL_PIPELINE_STAGE)?
            .and_then(|layers| (slots / pp).checked_div(layers));
        let mut vpp = chunks.or(count(flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK)?).unwrap_or(1).max(1);

        let mut list = vec![slots / pp; pp as usize];
        let (first, last) =
            (count(flag::DECODER_FIRST_PIPELINE_NUM_LAYERS)?, count(flag::DECODER_LAST_PIPELINE_NUM_LAYERS)?);
        if !noop.is_empty() {
            let chunk = (slots / (pp * vpp)).max(1);
            for layer in &noop {
                let stage = &mut list[(layer / chunk % pp) as usize];
                *stage = stage.saturating_sub(1);
            }
        } else if arguments.has(flag::NUM_LAYER_LIST) {
            list = numbers(flag::NUM_LAYER_LIST)?;
        } else if let Some(text) = arguments.value(flag::PIPELINE_MODEL_PARALLEL_LAYOUT) {
            let chunks = chunk_layers(text).ok_or(flag::PIPELINE_MODEL_PARALLEL_LAYOUT)?;
            vpp = (chunks.len() as u32 / pp).max(1);
            list =
                (0..pp as usize).map(|stage| chunks.iter().skip(stage).step_by(pp as usize).sum()).collect();
        } else if first.is_some() || last.is_some() {
            let ends = [first, last].into_iter().flatten();
            let middle = pp.saturating_sub(ends.clone().count() as u32);
            list = first
                .into_iter()
                .chain(even_split(slots.saturating_sub(ends.sum()), middle))
                .chain(last)
                .collect();
        } else if embedding + loss > 0 {
            list[0] = list[0].saturating_sub(embedding);
            list[pp as usize - 1] = list[pp as usize - 1].saturating_sub(loss);
        } else {
            list.clear();
        }
        Ok(Self { layers: total.map(|total| total - noop.len() as u32), pp, vpp, list, noop })
    }

    /// Whether `layout` asks for just these stages. Without a list it leaves padding as it is.
    pub fn suit(&self, layout: &Layout) -> bool {
        let even = self.layers.map_or_else(Vec::new, |layers| even_split(layers, self.pp));
        let same_list = match (self.list.as_slice(), layout.num_layer_list.as_slice()) {
            ([], []) => self.layers.is_none_or(|layers| layers.is_multiple_of(self.pp)),
            ([], wanted) => wanted == even && is_even(wanted),
            (own, []) => !self.noop.is_empty() || (own == even && !is_even(own)),
            (own, wanted) => own == wanted,
        };
        (self.pp, self.vpp) == (layout.pp, layout.vpp) && same_list
    }

    pub fn padded_layers(&self) -> Option<u32> {
        self.layers.map(|layers| layers + self.noop.len() as u32)
    }
}

fn is_even(list: &[u32]) -> bool {
    list.windows(2).all(|pair| pair[0] == pair[1])
}

/// The layers in each chunk of a layout string such as `Et*3|(tt|)*29,m|L`.
fn chunk_layers(text: &str) -> Option<Vec<u32>> {
    const MAX_LENGTH: usize = 8 * MAX_LAYERS as usize;
    let (mut spelled, mut group, mut unit) = (String::new(), 0, 0);
    let mut chars = text.chars().filter(|c| !",'\"\\".contains(*c)).peekable();
    while let Some(c) = chars.next() {
        match c {
            '(' => group = spelled.len(),
            ')' => unit = group,
            '*' => {
                let digits: String = std::iter::from_fn(|| chars.next_if(char::is_ascii_digit)).collect();
                let count = digits.parse::<usize>().ok().filter(|count| *count <= MAX_LENGTH)?;
                let repeated = spelled.split_off(unit.min(spelled.len())).repeat(count);
                spelled += &repeated;
            }
            'E' | 't' | 'm' | 'L' | '|' => {
                unit = spelled.len();
                spelled.push(c);
            }
            _ => return None,
        }
        if spelled.len() > MAX_LENGTH {
            return None;
        }
    }
    Some(spelled.split('|').map(|chunk| chunk.matches('t').count() as u32).collect())
}
