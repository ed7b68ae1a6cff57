//! A scene of meshes, two levels of pointers deep, there and back; and a struct of existing buffers
//! passed by value.

use devsession::{DevicePtr, Grid, Result, Session, element};

const SOURCE: &str = "
    struct Mesh { float3* points; unsigned short* corners; int point_count; };
    struct Scene { Mesh* meshes; int mesh_count; };
    struct Lift { const float* heights; int* moved; };
    __global__ void lift(Scene* scene, Lift by) {
        Mesh& mesh = scene->meshes[threadIdx.x];
        for (int i = 0; i < mesh.point_count; ++i) mesh.points[i].z += by.heights[threadIdx.x];
        atomicAdd(by.moved, mesh.point_count);
    }";

element! {
    struct Mesh { points: DevicePtr<[f32; 3]>, corners: DevicePtr<u16>, point_count: i32 }
    struct Scene { meshes: DevicePtr<Mesh>, mesh_count: i32 }
    struct Lift { heights: DevicePtr<f32>, moved: DevicePtr<i32> }
}

fn main() -> Result<()> {
    let session = Session::new()?;
    let square = [[0.0, 0.0, 0.0], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [1.0, 1.0, 0.0]];
    let scene = session.upload_deep(|packer| {
        let meshes = [
            Mesh {
                points: packer.add(&square[..3]),
                corners: packer.add(&[0, 1, 2]),
                point_count: 3,
            },
            Mesh {
                points: packer.add(&square),
                corners: packer.add(&[0, 1, 2, 2, 1, 3]),
                point_count: 4,
            },
        ];
        [Scene { meshes: packer.add(&meshes), mesh_count: 2 }]
    })?;

    let heights = session.upload(&[0.5, 2.0])?;
    let moved = session.zeros(1)?;
    let by = Lift { heights: session.device_ptr(&heights)?, moved: session.device_ptr(&moved)? };
    // SAFETY: there is a thread and a height for each mesh.
    unsafe {
        session.launch(&session.compile(SOURCE)?.kernel("lift")?, Grid::new(1, 2), (&scene, by))
    }?;

    let host = session.download_deep(&scene)?;
    let Scene { meshes, mesh_count } = host.root()[0];
    let second = host.follow(meshes, mesh_count as usize)?[1];
    let points = host.follow(second.points, second.point_count as usize)?;
    println!("The second mesh is now {points:?}");
    assert_eq!(points, square.map(|[x, y, _]| [x, y, 2.0]));
    assert_eq!(
        (host.follow(second.corners, 6)?, session.get(&moved, 0)?),
        (&[0, 1, 2, 2, 1, 3][..], 7)
    );
    Ok(())
}
