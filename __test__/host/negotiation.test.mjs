// Someone on the path who changes a handshake, so that the two ends would agree on less.
import { once } from 'node:events'
import test from 'ava'
import { freePort, manager } from '../helpers/fabric.mjs'
import { relay } from '../helpers/relay.mjs'

const METADATA_OFFSET = 66

function stripFeatures(chunk) {
  const features = chunk.indexOf('a hello') - METADATA_OFFSET
  return features < 0 ? chunk : chunk.fill(0, features, features + 8)
}

function offerOnlyVersion1(chunk) {
  if (chunk.includes('WEFT')) chunk[chunk.indexOf('WEFT') + 5] = 1
  return chunk
}

for (const [name, alter, message] of [
  ['strip a feature', stripFeatures, /altered on its way/],
  ['lower the version', offerOnlyVersion1, /secrets differ/],
]) {
  test(`with a secret, a relay cannot ${name}`, async (t) => {
    const owner = manager(t)
    const listener = await owner.listen(freePort, { secret: 'key' })
    const dial = async (change) =>
      owner.connect((await relay(t, listener.address, change)).address, { secret: 'key', metadata: 'a hello' })
    await (await dial((chunk) => chunk)).close()
    const [[rejection]] = await Promise.all([
      once(listener, 'rejected'),
      t.throwsAsync(dial(alter), { code: 'ERR_AUTH', message }),
    ])
    t.regex(rejection.message, message)
  })
}
