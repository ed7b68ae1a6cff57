// A struct for the device holds no host pointer and no slice.

devsession::element! { struct WithPointer { values: devsession::HostPtr<i32> } }
devsession::element! { struct WithSlice { values: &'static [i32] } }

fn main() {}
