//! Sends and receives, which are made as one group so that their order can't deadlock.

use super::collectives::BYTES;
use super::communicator::Communicator;
use crate::backend::nccl::IN_PROGRESS;
use crate::engine::Uses;
use crate::session::stream::Stream;
use crate::types::handle::Span;
use crate::{AsHandle, Element, Error, Handle, Result};
use std::collections::BTreeSet;
use std::marker::PhantomData;

/// One send or receive of an [`exchange`](Communicator::exchange).
#[derive(Debug, Clone, Copy)]
pub struct Transfer<'a> {
    span: Span,
    peer: usize,
    is_receive: bool,
    borrow: PhantomData<&'a ()>,
}

impl<'a> Transfer<'a> {
    /// Sends all of a buffer or a slice to a rank.
    pub fn send<T: Element>(from: impl AsHandle<T> + 'a, peer: usize) -> Self {
        Self { span: Handle::of(from).span, peer, is_receive: false, borrow: PhantomData }
    }

    /// Fills a buffer or a slice with what a rank sends, which has the same size.
    pub fn receive<T: Element>(to: impl AsHandle<T> + 'a, peer: usize) -> Self {
        Self { span: Handle::of(to).span, peer, is_receive: true, borrow: PhantomData }
    }
}

impl Communicator {
    /// Makes all of the transfers at once. Between two ranks, sends and receives pair up in their
    /// order. Only the ranks that are named take part. Nothing that is received may overlap another
    /// transfer. It blocks only as [`Communicator`] says.
    pub fn exchange(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let compares = self.admit(stream)?;
        for transfer in transfers {
            self.check_rank("peer", transfer.peer).and(stream.check_handle(&transfer.span))?;
        }
        let spans = Vec::from_iter(transfers.iter().map(|transfer| transfer.span));
        let placed = transfers.iter().zip(stream.engine().comparable(spans)?);
        check_apart(placed.map(|(&transfer, span)| Transfer { span, ..transfer }).collect())?;
        if !sizes(transfers, self.rank, false).eq(sizes(transfers, self.rank, true)) {
            return Err(Error::invalid(
                "exchange",
                "what a rank sends to itself it must receive in the same call, in the same sizes",
            ));
        }
        if compares { self.compare_first(stream, transfers) } else { self.group(stream, transfers) }
    }

    fn group(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let declare = |uses: &mut Uses<'_>| {
            transfers
                .iter()
                .map(|transfer| uses.buffer(&transfer.span, transfer.is_receive))
                .collect::<Result<Vec<_>>>()
        };
        // SAFETY: each call touches its own use.
        unsafe {
            self.submit(stream, "exchange", declare, |nccl, addresses, comm, raw| {
                (nccl.group_start)();
                let codes = transfers.iter().zip(addresses).map(|(transfer, address)| {
                    let call = if transfer.is_receive { nccl.receive } else { nccl.send };
                    call(address, transfer.span.bytes, BYTES, transfer.peer as _, comm, raw)
                });
                let failure = codes.into_iter().find(|&code| code != 0 && code != IN_PROGRESS);
                let ended = (nccl.group_end)();
                failure.unwrap_or(ended)
            })
        }
    }

    /// Trades summaries with each rank that is named, and fails on both ranks of a pair that disagrees.
    /// The other pairs' transfers are made even so, since their ranks go on to them. Blocks.
    fn compare_first(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let peers = BTreeSet::from_iter(transfers.iter().map(|transfer| transfer.peer));
        let summarize = |&peer| [false, true].map(|way| summary(sizes(transfers, peer, way)));
        let ours = Vec::from_iter(peers.iter().map(summarize));
        let told = stream.upload(&ours)?;
        let heard = stream.zeros::<[Summary; 2]>(ours.len())?;
        let mut trades = vec![];
        for (at, &peer) in peers.iter().enumerate() {
            trades.push(Transfer::send(told.slice(at..=at)?, peer));
            trades.push(Transfer::receive(heard.slice(at..=at)?, peer));
        }
        self.group(stream, &trades)?;

        let (mut agreed, mut first_reason) = (transfers.to_vec(), None);
        for ((peer, ours), theirs) in peers.into_iter().zip(ours).zip(stream.download(&heard)?) {
            if let Some(reason) = disagreement([(self.rank, ours), (peer, theirs)]) {
                agreed.retain(|transfer| transfer.peer != peer);
                first_reason.get_or_insert(reason);
            }
        }
        self.group(stream, &agreed)?;
        first_reason.map_or(Ok(()), |reason| Err(Error::invalid("exchange", reason)))
    }
}

/// The sizes of the sends to one rank, or of the receives from it.
fn sizes(transfers: &[Transfer<'_>], peer: usize, is_receive: bool) -> impl Iterator<Item = usize> {
    let chosen =
        transfers.iter().filter(move |one| (one.peer, one.is_receive) == (peer, is_receive));
    chosen.map(|transfer| transfer.span.bytes)
}

/// Of a list of transfers: their number, their bytes in all, and a checksum of their sizes in order.
type Summary = [u64; 3];

fn summary(sizes: impl Iterator<Item = usize>) -> Summary {
    sizes.fold([0; 3], |[count, bytes, checksum], size| {
        let mixed = (checksum ^ size as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(31);
        [count + 1, bytes + size as u64, mixed]
    })
}

/// What is wrong between two ranks, each with the summaries of its sends and of its receives.
fn disagreement([one, other]: [(usize, [Summary; 2]); 2]) -> Option<String> {
    let directions = [(one, other), (other, one)];
    let ((sender, [sent, _]), (receiver, [_, received])) =
        directions.into_iter().find(|((_, [sent, _]), (_, [_, received]))| sent != received)?;
    let [sent, received] =
        [sent, received].map(|[count, bytes, _]| format!("{bytes} bytes in {count} transfers"));
    let note = if sent == received { ", of other sizes" } else { "" };
    Some(format!("rank {sender} sends {sent} to rank {receiver}, which receives {received}{note}"))
}

fn check_apart(mut sorted: Vec<Transfer>) -> Result<()> {
    sorted.retain(|transfer| transfer.span.bytes > 0);
    sorted.sort_by_key(|transfer| (transfer.span.serial, transfer.span.offset));
    // Among the earlier transfers in the same buffer: the send that reaches furthest, and the receive
    // that does.
    let mut furthest: [Option<Span>; 2] = [None; 2];
    for Transfer { span, is_receive, .. } in sorted {
        if furthest[usize::from(!is_receive)..]
            .iter()
            .flatten()
            .any(|earlier| earlier.overlaps(&span))
        {
            return Err(Error::invalid(
                "exchange",
                "what it receives overlaps another of its transfers; receive into another buffer",
            ));
        }
        let known = &mut furthest[usize::from(is_receive)];
        *known = known.filter(|known| known.contains(&span)).or(Some(span));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ranks_see_any_difference_in_direction_number_size_or_order() {
        let lists: [&[usize]; 7] = [&[], &[0], &[16], &[16, 16], &[32], &[8, 24], &[24, 8]];
        let pairs = || lists.iter().flat_map(|&sends| lists.map(|receives| [sends, receives]));
        for (first, second) in pairs().flat_map(|first| pairs().map(move |second| (first, second)))
        {
            let [one, other] = [(0, first), (1, second)]
                .map(|(rank, lists)| (rank, lists.map(|sizes| summary(sizes.iter().copied()))));
            let found = [[one, other], [other, one]].map(|ranks| disagreement(ranks).is_some());
            assert_eq!(found, [first != [second[1], second[0]]; 2], "{first:?} {second:?}");
        }
    }

    #[test]
    fn only_an_overlap_with_a_receive_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let transfer = |_| Transfer {
                span: Span::foreign(random.u64(..30), random.usize(..8)),
                peer: 0,
                is_receive: random.bool(),
                borrow: PhantomData,
            };
            let transfers: Vec<_> = (0..4).map(transfer).collect();
            let clash = |one: &Transfer, other: &Transfer| {
                (one.is_receive || other.is_receive) && one.span.overlaps(&other.span)
            };
            let any =
                (0..4).any(|one| (0..one).any(|other| clash(&transfers[one], &transfers[other])));
            assert_eq!(check_apart(transfers.clone()).is_err(), any, "{transfers:?}");
        }
    }
}
