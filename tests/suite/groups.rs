//! Cooperative groups give the same results on both backends.

use crate::support::*;
use devsession::{Grid, Session};

/// Runs `body` in one block, with `t` as the thread's rank, and checks the `N` values that each
/// thread puts in `out`.
fn check<const N: usize>(threads: i32, body: &str, expected: impl Fn(i32) -> [i32; N]) -> Outcome {
    let source = format!(
        "#include <cooperative_groups.h>
        #include <cooperative_groups/memcpy_async.h>
        #include <cooperative_groups/reduce.h>
        #include <cooperative_groups/scan.h>
        namespace cg = cooperative_groups;
        __global__ void k(int* all) {{
            const cg::thread_block block = cg::this_thread_block();
            const int t = block.thread_rank();
            int* out = all + {N} * t;
            {body}
        }}"
    );
    let session = Session::new()?;
    let out = session.zeros::<i32>(N * threads as usize)?;
    unsafe {
        session.launch(&kernel(&session, &source, "k")?, Grid::new(1, threads as u32), (&out,))
    }?;
    for (t, got) in (0..).zip(session.download(&out)?.chunks(N)) {
        assert_eq!(got, expected(t), "thread {t}");
    }
    Ok(())
}

#[test]
fn tiles_shuffle_and_vote_among_their_own_threads() -> Outcome {
    let body = "const cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
        const cg::thread_group pair = cg::tiled_partition(tile, 2);
        out[0] = tile.meta_group_rank() * 100 + tile.meta_group_size();
        out[1] = tile.shfl(make_int3(0, 0, t), 3).z;
        out[2] = tile.shfl_down(t, 2);
        out[3] = tile.ballot(t % 4 == 1);
        out[4] = tile.match_any(t / 4);
        out[5] = pair.size() * 10 + pair.thread_rank();";
    check(64, body, |t| {
        let down = if t % 8 < 6 { t + 2 } else { t };
        [t / 8 * 100 + 8, t / 8 * 8 + 3, down, 0x22, 15 << (t & 4), 20 + t % 2]
    })
}

#[test]
fn partitions_rank_their_threads_by_lane() -> Outcome {
    let body = "const auto warp = cg::tiled_partition<32>(block);
        const cg::coalesced_group third = cg::labeled_partition(warp, t % 3);
        out[0] = third.size() * 100 + third.thread_rank();
        out[1] = third.meta_group_rank();
        out[2] = third.shfl_up(t, 1);
        out[3] = cg::binary_partition(warp, t < 5).size();
        out[4] = cg::invoke_one_broadcast(third, [&] { return t % 3 + 7; });";
    check(32, body, |t| {
        let size = if t % 3 < 2 { 11 } else { 10 };
        [
            size * 100 + t / 3,
            t % 3,
            if t < 3 { t } else { t - 3 },
            if t < 5 { 5 } else { 27 },
            t % 3 + 7,
        ]
    })
}

#[test]
fn each_branch_has_its_own_coalesced_threads() -> Outcome {
    let body = "if (t % 4) out[0] = cg::reduce(cg::coalesced_threads(), 1, cg::plus<int>());
        else out[0] = cg::coalesced_threads().thread_rank();";
    check(32, body, |t| [if t % 4 > 0 { 24 } else { t / 4 }])
}

#[test]
fn floats_are_summed_in_the_gpus_order() -> Outcome {
    // Only a butterfly that starts with the far half cancels the large terms before they swallow the ones.
    let body = "const auto warp = cg::tiled_partition<32>(block);
        out[0] = cg::reduce(warp, t == 0 ? 1e9f : t == 16 ? -1e9f : 1.f, cg::plus<float>());
        out[1] = cg::reduce(warp, t, [](int x, int y) { return max(x, y); });
        out[2] = cg::inclusive_scan(warp, t);
        out[3] = cg::exclusive_scan(warp, t + 5, cg::greater<int>());";
    check(32, body, |t| [30, 31, t * (t + 1) / 2, if t > 0 { t + 4 } else { 0 }])
}

#[test]
fn tiles_of_several_warps_wait_only_for_themselves() -> Outcome {
    let body = "__shared__ cg::block_tile_memory<256> memory;
        const auto tile = cg::tiled_partition<128>(cg::this_thread_block(memory));
        out[0] = cg::exclusive_scan(tile, 2);
        out[1] = tile.any(t == 200);
        if (tile.meta_group_rank() == 1) out[2] = cg::reduce(tile, t, cg::plus<int>()) + tile.shfl(t, 100);";
    check(256, body, |t| [t % 128 * 2, t / 128, t / 128 * ((128..256).sum::<i32>() + 228)])
}

#[test]
fn a_block_copies_together() -> Outcome {
    let body = "__shared__ int copy[50];
        out[0] = t * t;
        cg::sync(block);
        cg::memcpy_async(block, copy, all, sizeof copy);
        cg::wait(block);
        out[0] = copy[49 - t] + cg::this_grid().num_threads();";
    check(50, body, |t| [(49 - t) * (49 - t) + 50])
}
