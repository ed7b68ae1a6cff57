// `element!` vouches only for the fields that it was shown, even if its own struct is left out.

#[derive(Clone, Copy)]
struct OtherType {
    value: &'static u64,
}
devsession::element! { #[cfg(any())] struct OtherType { value: u64 } }

#[derive(Clone, Copy)]
struct OneMore {
    value: u64,
    hidden: &'static u64,
}
devsession::element! { #[cfg(any())] struct OneMore { value: u64 } }

#[derive(Clone, Copy)]
union Overlaid {
    value: u64,
    hidden: &'static u64,
}
devsession::element! { #[cfg(any())] struct Overlaid { value: u64 } }

fn main() {}
