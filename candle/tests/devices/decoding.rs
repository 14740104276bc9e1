//! The cache and the sampler, each by itself.

use candle_core::{DType, Device, Result, Tensor};
use graphpool_candle::{Buckets, CacheShape, KvCache, Sampler, Sampling};

use crate::common::{assert_refused, values};

crate::tests![
    each_row_reads_back_just_what_it_has_stored,
    a_cache_refuses_a_bad_step_and_is_unchanged,
    draws_follow_the_softmax,
    each_row_is_sampled_by_itself,
    bad_sampling_is_refused,
];

const SHAPE: CacheShape = CacheShape { layers: 2, heads: 2, head_size: 512, rows: 3, max_len: 400 };

/// On a GPU, the cache grows by several mappings under the same graphs.
fn each_row_reads_back_just_what_it_has_stored(device: &Device) -> Result<()> {
    let (mut cache, mut buckets) =
        (KvCache::new(SHAPE, DType::F32, device)?, Buckets::new(device, [4])?);
    let (mut random, mut expected) = (fastrand::Rng::with_seed(1), [const { Vec::new() }; 3]);
    const WIDTH: usize = 24;
    for step in 0..48 {
        let (mut additions, mut new) = (Vec::new(), Vec::new());
        for row in (0..3).filter(|row| (step + row) % 4 != 0) {
            let count = random.usize(1..=WIDTH);
            if expected[row].len() + count > SHAPE.max_len || random.u8(..32) == 0 {
                expected[row].truncate(random.usize(..70));
                cache.truncate(row, expected[row].len())?;
            }
            // Padding is not a number, so it would show wherever it went.
            let added = (0..WIDTH)
                .map(|index| if index < count { random.u16(1..) as f32 } else { f32::NAN });
            new.extend(added);
            expected[row].extend_from_slice(&new[new.len() - WIDTH..][..count]);
            additions.push((row, count));
        }
        let new = Tensor::from_vec(new, (additions.len(), WIDTH, 1, 1), device)?;
        let places = cache.advance(&additions, WIDTH)?;
        let results = buckets.run((), [&new, &places], |inputs| {
            let step = cache.step(&inputs[1], WIDTH)?;
            let keys = inputs[0].broadcast_as((inputs[0].dim(0)?, WIDTH, 2, 512))?;
            step.append(0, &keys.zeros_like()?, &keys.zeros_like()?)?;
            let (keys, values) = step.append(1, &keys, &keys.neg()?)?;
            let corner = |all: Tensor, head, index| all.narrow(1, head, 1)?.narrow(3, index, 1);
            Ok(vec![
                corner(keys, 0, 0)?,
                corner(values, 1, 511)?.neg()?,
                step.mask()?.narrow(2, WIDTH - 1, 1)?.exp()?,
            ])
        })?;
        for (index, &(row, _)) in additions.iter().enumerate() {
            let mut stored = expected[row].clone();
            stored.resize(results[0].dim(2)?, 0.0);
            let is_seen: Vec<_> = stored.iter().map(|value| value.min(1.0)).collect();
            let all = results.iter().map(|result| values(&result.get(index)?));
            assert_eq!(all.collect::<Result<Vec<_>>>()?, [stored.clone(), stored, is_seen]);
            assert_eq!(cache.position(row)?, expected[row].len());
        }
    }
    assert!((512..=3 * 448).contains(&cache.capacity()), "{cache:?}");
    assert!(!device.is_cuda() || buckets.stats().replays > 30, "{:?}", buckets.stats());
    Ok(())
}

fn a_cache_refuses_a_bad_step_and_is_unchanged(device: &Device) -> Result<()> {
    let mut cache = KvCache::new(SHAPE, DType::F32, device)?;
    assert_eq!(cache.capacity(), 0);
    let places = cache.advance(&[(1, 399)], 399)?;
    assert_refused(cache.advance(&[(0, 1), (1, 2)], 2), "max_len");
    assert_refused(cache.advance(&[(0, 1), (3, 1)], 1), "no row 3");
    assert_refused(cache.advance(&[(0, 1), (0, 1)], 1), "once");
    assert_refused(cache.advance(&[(0, 2)], 1), "from 1 to 1");
    assert_refused(cache.advance(&[], 1), "must have a row");
    assert_refused(cache.step(&places, 1), "width of 1");
    assert_eq!((cache.position(0)?, cache.position(1)?), (0, 399));

    assert_refused(KvCache::new(CacheShape { rows: 0, ..SHAPE }, DType::F32, device), "0");
    let endless = CacheShape { max_len: usize::MAX, ..SHAPE };
    assert_refused(KvCache::new(endless, DType::F32, device), "too large");
    Ok(())
}

/// The logits of four tokens, which lie in three of the sampler's groups. The others are all but impossible.
const LIKELY: [(usize, f32); 4] = [(3, 2.0), (500, 1.0), (700, 0.0), (1299, 1.5)];

fn logits(rows: usize, device: &Device) -> Result<Tensor> {
    let mut logits = vec![-60f32; 1300];
    LIKELY.iter().for_each(|&(token, logit)| logits[token] = logit);
    Tensor::new(logits, device)?.unsqueeze(0)?.repeat((rows, 1))
}

fn sample(
    rows: &[(Sampling, usize)],
    buckets: &mut Buckets<()>,
    device: &Device,
) -> Result<Vec<u32>> {
    let sampler = Sampler::new(1300, device);
    let inputs = [&logits(rows.len(), device)?, &sampler.draws(rows)?];
    buckets.run((), inputs, |inputs| Ok(vec![sampler.sample(&inputs[0], &inputs[1])?]))?[0]
        .to_vec1()
}

fn draws_follow_the_softmax(device: &Device) -> Result<()> {
    let mut buckets = Buckets::new(device, [256])?;
    for (temperature, top_k, least) in
        [(1.0, None, 0.0), (2.5, None, 0.0), (0.7, Some(3), 1.0), (9.0, Some(1), 2.0)]
    {
        let sampling = Sampling::temperature(temperature).seed(5);
        let sampling = top_k.map_or(sampling, |k| sampling.top_k(k));
        let rows: Vec<_> = (0..1500).map(|position| (sampling, position)).collect();
        let drawn = rows.chunks(250).map(|rows| sample(rows, &mut buckets, device));
        let drawn = drawn.collect::<Result<Vec<_>>>()?.concat();

        let weight =
            |logit: f32| if logit < least { 0.0 } else { (logit as f64 / temperature).exp() };
        let total: f64 = LIKELY.iter().map(|&(_, logit)| weight(logit)).sum();
        for (token, logit) in LIKELY {
            let count = drawn.iter().filter(|&&drawn| drawn as usize == token).count() as f64;
            let share = weight(logit) / total;
            let deviation = (1500.0 * share * (1.0 - share)).sqrt();
            assert!(
                (count - 1500.0 * share).abs() <= 4.0 * deviation,
                "{sampling:?}: {count} of {token}"
            );
        }
    }
    Ok(())
}

fn each_row_is_sampled_by_itself(device: &Device) -> Result<()> {
    let mut buckets = Buckets::new(device, [1, 4])?;
    let warm = Sampling::temperature(3.0);
    for position in 0..12 {
        let rows =
            [Sampling::greedy(), warm.seed(1), warm.top_k(2).seed(2)].map(|one| (one, position));
        let alone = rows.iter().map(|&row| sample(&[row], &mut buckets, device));
        let alone = alone.collect::<Result<Vec<_>>>()?.concat();
        assert_eq!(sample(&rows, &mut buckets, device)?, alone);
        assert!(alone[0] == 3 && [3, 1299].contains(&alone[2]), "{alone:?}");
    }
    assert_eq!(sample(&[(Sampling::temperature(1e-300), 0)], &mut buckets, device)?, [3]);
    Ok(())
}

fn bad_sampling_is_refused(device: &Device) -> Result<()> {
    let sampler = Sampler::new(1000, device);
    for temperature in [-1.0, f64::NAN, f64::INFINITY] {
        assert_refused(sampler.draws(&[(Sampling::temperature(temperature), 0)]), "temperature");
    }
    assert_refused(sampler.draws(&[(Sampling::greedy().top_k(0), 0)]), "top-k");
    let draws = sampler.draws(&[(Sampling::greedy(), 0)])?;
    assert_refused(sampler.sample(&logits(1, device)?, &draws), "vocabulary of 1000");
    Ok(())
}
