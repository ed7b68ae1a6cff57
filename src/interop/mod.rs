//! Other libraries' types on the session's memory: cust, DLPack and NCCL.

#[cfg(feature = "cuda")]
mod cust;
pub mod dlpack;
#[cfg(feature = "nccl")]
pub mod nccl;
