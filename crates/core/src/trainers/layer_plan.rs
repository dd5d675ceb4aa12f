//! What each of a model's layers is made of, as the job's arguments say.

use super::layer_pattern::read_pattern;
use super::table::flag;
use super::traits::TokenMixer;
use crate::job::Arguments;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerPlan {
    pub mixer: MixerKind,
    /// A layer of a hybrid model is a mixer or an MLP, and never both.
    pub has_mlp: bool,
    pub has_experts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MixerKind {
    None,
    Attention { window: Option<u32> },
    Sparse,
    Linear,
    Mamba,
}

impl Arguments {
    /// A plan for each real layer. Only a mixture has layers with experts.
    pub fn layer_plans(&self, layers: u32, is_mixture: bool) -> Vec<LayerPlan> {
        let (token_mixer, sliding_window) = (self.token_mixer(), self.sliding_window());
        let numbers = self.layer_numbers(layers);
        let experts = if is_mixture { self.expert_layers(&numbers) } else { vec![false; numbers.len()] };
        let letters = self.hybrid_letters(layers, token_mixer);
        let linear = self.periodic_layers(&[flag::FULL_ATTENTION_INTERVAL, flag::LINEAR_ATTENTION_FREQ]);
        let windowed = self.windowed_layers();
        let plan = |(number, has_experts): (u32, bool)| {
            let attention = MixerKind::Attention { window: sliding_window.filter(|_| windowed.has(number)) };
            let alone = |mixer| LayerPlan { mixer, has_mlp: false, has_experts: false };
            let mixer = match token_mixer {
                Some(TokenMixer::SparseAttention) => MixerKind::Sparse,
                Some(TokenMixer::LinearAttention) if linear.has(number) => MixerKind::Linear,
                _ => attention,
            };
            match letters.get(number as usize).or(letters.last()) {
                None => LayerPlan { mixer, has_mlp: true, has_experts },
                Some('M') => alone(MixerKind::Mamba),
                Some('G') => alone(MixerKind::Linear),
                Some('D') => alone(MixerKind::Sparse),
                Some('-') => LayerPlan { mixer: MixerKind::None, has_mlp: true, has_experts: false },
                Some('E') => LayerPlan { mixer: MixerKind::None, has_mlp: true, has_experts: is_mixture },
                Some(_) => alone(attention),
            }
        };
        numbers.into_iter().zip(experts).map(plan).collect()
    }

    /// A letter for each layer of a hybrid model, as in Megatron's patterns. Empty for any other model.
    fn hybrid_letters(&self, layers: u32, mixer: Option<TokenMixer>) -> Vec<char> {
        if let Some(pattern) =
            self.value(flag::HYBRID_LAYER_PATTERN).or(self.value(flag::HYBRID_OVERRIDE_PATTERN))
        {
            // Bars mark the stages, and the layers of multi-token prediction follow a slash.
            return pattern
                .chars()
                .take_while(|&letter| letter != '/')
                .filter(|letter| !"|'\"".contains(*letter))
                .collect();
        }
        if mixer != Some(TokenMixer::Mamba) {
            return Vec::new();
        }
        let mut letters = vec!['M'; layers as usize];
        for (letter, ratio) in [('*', flag::HYBRID_ATTENTION_RATIO), ('-', flag::HYBRID_MLP_RATIO)] {
            // Megatron spreads each kind evenly over the layers that are still Mamba's.
            let mut free: Vec<&mut char> = letters.iter_mut().filter(|letter| **letter == 'M').collect();
            let wanted = (f64::from(layers) * self.number(ratio).unwrap_or(0.0)).round() as usize;
            let (count, places) = (wanted.min(free.len()), free.len());
            for index in 0..count {
                *free[(2 * index + 1) * places / (2 * count)] = letter;
            }
        }
        letters
    }

    fn windowed_layers(&self) -> Periodic {
        if self.has(flag::INTERLEAVE_SLIDING_WINDOW) {
            return Periodic::AllButEvery(2);
        }
        self.periodic_layers(&[flag::WINDOW_ATTN_SKIP_FREQ])
    }

    fn periodic_layers(&self, flags: &[super::Flag]) -> Periodic {
        let Some(text) = flags.iter().find_map(|&flag| self.value(flag)) else { return Periodic::All };
        match text.parse() {
            Ok(period) => Periodic::AllButEvery(period),
            Err(_) => read_pattern(text).map_or(Periodic::All, Periodic::Listed),
        }
    }
}

/// The layers that have a cheaper kind of attention.
enum Periodic {
    All,
    AllButEvery(u32),
    Listed(Vec<bool>),
}

impl Periodic {
    fn has(&self, number: u32) -> bool {
        match self {
            Self::All => true,
            Self::AllButEvery(period) => !(number + 1).is_multiple_of(*period),
            Self::Listed(listed) => listed.get(number as usize).or(listed.last()).is_none_or(|&has| has),
        }
    }
}
