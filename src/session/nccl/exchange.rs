//! Sends and receives, which are made as one group so that their order can't deadlock.

use super::collectives::BYTES;
use super::communicator::Communicator;
use crate::backend::nccl::IN_PROGRESS;
use crate::engine::Uses;
use crate::session::stream::Stream;
use crate::types::buffer::Span;
use crate::{AsHandle, Buffer, Element, Error, Result};

/// One send or receive of an [`exchange`](Communicator::exchange).
#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    span: Span,
    peer: usize,
    is_receive: bool,
}

impl Transfer {
    /// Sends all of a buffer or a slice to a rank.
    pub fn send<T: Element>(from: impl AsHandle<Buffer<T>>, peer: usize) -> Self {
        Self { span: from.handle().span, peer, is_receive: false }
    }

    /// Fills a buffer or a slice with what a rank sends, which has the same size.
    pub fn receive<T: Element>(to: impl AsHandle<Buffer<T>>, peer: usize) -> Self {
        Self { span: to.handle().span, peer, is_receive: true }
    }
}

impl Communicator {
    /// Makes all of the transfers at once. Between two ranks, sends and receives pair up in their order.
    /// Only the ranks that are named take part. Nothing that is received may overlap another transfer.
    pub fn exchange(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let compares = self.admit(stream)?;
        for transfer in transfers {
            self.check_rank("peer", transfer.peer).and(stream.check_handle(&transfer.span))?;
        }
        check_apart(transfers)?;
        let own = |is_receive| {
            let own = transfers.iter().filter(move |transfer| {
                (transfer.peer, transfer.is_receive) == (self.rank, is_receive)
            });
            own.map(|transfer| transfer.span.bytes)
        };
        if !own(false).eq(own(true)) {
            return Err(Error::invalid(
                "exchange",
                "what a rank sends to itself it must receive in the same call, in the same sizes",
            ));
        }
        if compares {
            self.compare_sizes(stream, transfers)?;
        }
        self.group(stream, transfers)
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

    /// Fails on both ranks of a pair whose sizes differ. Blocks.
    fn compare_sizes(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let (count, ours) = (transfers.len(), transfers.iter().map(|transfer| transfer.span.bytes));
        let sizes = stream.own(stream.upload(&ours.clone().chain(ours).collect::<Vec<_>>())?)?;
        // The senders tell their sizes, and then the receivers do.
        for speakers_receive in [false, true] {
            let sized = transfers.iter().enumerate().map(|(index, transfer)| {
                let listens = transfer.is_receive != speakers_receive;
                let at = index + if listens { count } else { 0 };
                Ok(Transfer {
                    span: sizes.slice(at..=at)?.span,
                    peer: transfer.peer,
                    is_receive: listens,
                })
            });
            self.group(stream, &sized.collect::<Result<Vec<_>>>()?)?;
        }
        let theirs = stream.download(sizes.slice(count..)?)?;
        match transfers.iter().zip(theirs).find(|(transfer, theirs)| transfer.span.bytes != *theirs)
        {
            None => Ok(()),
            Some((Transfer { span, peer, .. }, theirs)) => {
                let reason = format!(
                    "rank {} has {} bytes for a transfer, and rank {peer} has {theirs}",
                    self.rank, span.bytes
                );
                Err(Error::invalid("exchange", reason))
            }
        }
    }
}

fn check_apart(transfers: &[Transfer]) -> Result<()> {
    let mut sorted: Vec<_> = transfers.iter().filter(|transfer| transfer.span.bytes > 0).collect();
    sorted.sort_by_key(|transfer| (transfer.span.serial, transfer.span.offset));
    // Of the earlier ones in the same buffer: the send, and the receive, that reach furthest.
    let mut furthest: [Option<Span>; 2] = [None; 2];
    for &&Transfer { span, is_receive, .. } in &sorted {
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
    fn only_an_overlap_with_a_receive_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let transfer = |_| Transfer {
                span: Span::foreign(random.u64(..30), random.usize(..8)),
                peer: 0,
                is_receive: random.bool(),
            };
            let transfers: Vec<_> = (0..4).map(transfer).collect();
            let clash = |one: &Transfer, other: &Transfer| {
                (one.is_receive || other.is_receive) && one.span.overlaps(&other.span)
            };
            let any =
                (0..4).any(|one| (0..one).any(|other| clash(&transfers[one], &transfers[other])));
            assert_eq!(check_apart(&transfers).is_err(), any, "{transfers:?}");
        }
    }
}
