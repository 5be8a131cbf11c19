// An array of addresses is the rails of one peer. These arrays lead to more than one.
import { once } from 'node:events'
import test from 'ava'
import { Mesh, Subscriber } from 'weftnet'
import { codeOf, freePort, manager } from '../helpers/fabric.mjs'
import { dial, managerOf, publish, samePort, serve } from '../helpers/patterns.mjs'
import { echoing } from '../helpers/shared-memory.mjs'

const SEVERAL_PEERS = { code: 'ERR_INVALID_ARG_VALUE', message: /different listeners.*rails of one peer.*`servers`/ }
const PATIENT = { retry: true, timeoutMs: 60_000 }
const addressesOf = (listeners) => listeners.map(({ address }) => address)

for (const [where, listenElsewhere] of Object.entries({
  'one manager': (_, owner) => owner.listen(freePort),
  'two managers': (t) => manager(t).listen(freePort),
  'two processes': (t) => echoing(t, { address: freePort }),
})) {
  test(`addresses of two listeners in ${where} fail the dial, and no connection is handed out`, async (t) => {
    const owner = manager(t)
    const [first, other] = [await owner.listen(freePort), await listenElsewhere(t, owner)]
    for (const addresses of [addressesOf([first, other]), addressesOf([other, first, first])]) {
      await t.throwsAsync(owner.connect(addresses, PATIENT), SEVERAL_PEERS)
    }
    t.is(await codeOf(first.accept({ timeoutMs: 50 })), 'ETIMEDOUT')
  })
}

test('a client, a subscriber and a mesh member are refused two peers as rails', async (t) => {
  const both = async (open) => addressesOf([await open(), await open()])
  const member = () => Mesh.listen(freePort, { manager: managerOf(t) })
  await t.throwsAsync(dial(t, await both(() => serve(t, {}))), SEVERAL_PEERS)
  await t.throwsAsync(Subscriber.connect(await both(() => publish(t)), { manager: managerOf(t) }), SEVERAL_PEERS)
  await t.throwsAsync((await member()).peer(await both(member)), SEVERAL_PEERS)
})

test('a rail that turns out later to lead to another listener is a warning, and the connection goes on', async (t) => {
  const owner = manager(t)
  const [listener, late] = [await owner.listen(freePort), await owner.listen(freePort)]
  await late.close()
  const [a, b] = [await owner.connect(addressesOf([listener, late])), await listener.accept()]
  const [[warning]] = await Promise.all([once(process, 'warning'), owner.listen(samePort(late))])
  t.regex(warning.message, new RegExp(`${listener.address}.*different listener.*rails of one peer`))
  await a.send('still here')
  t.is(`${(await b.receive()).data}`, 'still here')
})
