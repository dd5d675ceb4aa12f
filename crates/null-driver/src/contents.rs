//! What is known of the values in device memory.
//!
//! Writing a large tensor would give it pages, so its range is only marked as blank, and reads as zeroes.
//! A range whose values a device would have computed, and the driver did not, carries a [`Loss`]. Losses pass
//! from an operator's inputs to its outputs, so that a read by the host can name where its values were lost.

use std::collections::BTreeMap;
use std::ops::Range;

use null_cann::{Cause, Dtype};

/// Device addresses.
pub type Span = Range<usize>;

/// Losses order by their cause, so the greatest is the one to report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub cause: Cause,
    pub operator: &'static str,
    /// The type of the values that hold the loss now.
    pub dtype: Dtype,
}

impl Loss {
    /// For a copy or an allocation, which knows no type.
    pub fn of_bytes(cause: Cause, operator: &'static str) -> Self {
        Self { cause, operator, dtype: Dtype::Uint8 }
    }
}

#[derive(Clone, Copy, Debug)]
struct Region {
    end: usize,
    /// Its values are zeroes, whatever the pages hold.
    blank: bool,
    loss: Option<Loss>,
}

/// Regions by their start. They do not overlap, and memory outside them holds true values.
#[derive(Default)]
pub struct Contents(BTreeMap<usize, Region>);

impl Contents {
    /// Notes that the span's values are zeroes, without touching it.
    pub fn blank(&mut self, span: Span, loss: Option<Loss>) {
        self.replace(span, true, loss);
    }

    /// Notes that the span's pages hold its values.
    pub fn written(&mut self, span: Span, loss: Option<Loss>) {
        self.replace(span, false, loss);
    }

    pub fn loss(&self, span: &Span) -> Option<Loss> {
        self.overlaps(span).filter_map(|(_, region)| region.loss).max()
    }

    pub fn is_blank(&self, span: &Span) -> bool {
        let blank_parts = self.overlaps(span).filter(|(_, region)| region.blank);
        blank_parts.map(|(part, _)| part.len()).sum::<usize>() == span.len()
    }

    /// Makes the span's pages hold its values, so that it can be read or partly written.
    ///
    /// # Safety
    /// The span must lie in memory that the driver has mapped.
    pub unsafe fn settle(&mut self, span: &Span) {
        let blank_parts: Vec<_> = self.overlaps(span).filter(|(_, region)| region.blank).collect();
        for (part, region) in blank_parts {
            // SAFETY: The part lies within the span.
            unsafe { clear(&part) };
            self.written(part, region.loss);
        }
    }

    /// The regions that reach into the span, each with the part of the span that it covers.
    fn overlaps(&self, span: &Span) -> impl Iterator<Item = (Span, Region)> {
        let reaching = self.0.range(..span.end).rev().take_while(|(_, region)| region.end > span.start);
        let parts =
            reaching.map(|(&start, &region)| (start.max(span.start)..region.end.min(span.end), region));
        parts.filter(|(part, _)| !part.is_empty())
    }

    fn replace(&mut self, span: Span, blank: bool, loss: Option<Loss>) {
        if span.is_empty() {
            return;
        }
        self.split_at(span.start);
        self.split_at(span.end);
        while let Some((&start, _)) = self.0.range(span.clone()).next() {
            self.0.remove(&start);
        }
        if blank || loss.is_some() {
            self.0.insert(span.start, Region { end: span.end, blank, loss });
        }
    }

    fn split_at(&mut self, address: usize) {
        if let Some((_, region)) = self.0.range_mut(..address).next_back()
            && region.end > address
        {
            let tail = *region;
            region.end = address;
            self.0.insert(address, tail);
        }
    }
}

/// Zeroes a span. Whole pages are given back to the kernel instead, so they take no memory.
///
/// # Safety
/// The span must lie in a private anonymous mapping.
unsafe fn clear(span: &Span) {
    // It is a multiple of every page size of both processors.
    const PAGE: usize = 1 << 16;
    let first_page = span.start.next_multiple_of(PAGE).min(span.end);
    let pages = first_page..(span.end / PAGE * PAGE).max(first_page);
    // SAFETY: All three parts lie within the span, and dropped anonymous pages come back as zeroes.
    unsafe {
        std::ptr::write_bytes(span.start as *mut u8, 0, pages.start - span.start);
        std::ptr::write_bytes(pages.end as *mut u8, 0, span.end - pages.end);
        if !pages.is_empty() {
            libc::madvise(pages.start as *mut _, pages.len(), libc::MADV_DONTNEED);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const BYTES: usize = 40;

    fn span() -> impl Strategy<Value = Span> {
        (0..=BYTES, 0..=BYTES).prop_map(|(a, b)| a.min(b)..a.max(b))
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn regions_agree_with_a_record_of_every_byte(
            changes in prop::collection::vec((span(), any::<bool>(), 0..3_usize), 0..12),
            asked in span(),
        ) {
            let causes = [None, Some(Cause::Peer), Some(Cause::NoKernel)];
            let mut contents = Contents::default();
            let mut bytes = [(false, None); BYTES];
            for (span, blank, cause) in changes {
                let loss = causes[cause].map(|cause| Loss::of_bytes(cause, "test"));
                bytes[span.clone()].fill((blank, loss));
                contents.replace(span, blank, loss);
            }
            let bytes = &bytes[asked.clone()];
            prop_assert_eq!(contents.is_blank(&asked), bytes.iter().all(|(blank, _)| *blank));
            prop_assert_eq!(contents.loss(&asked), bytes.iter().filter_map(|(_, loss)| *loss).max());
        }
    }
}
