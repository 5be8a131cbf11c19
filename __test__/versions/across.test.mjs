// Run with WEFTNET_LIBFABRIC set to a 2.x build, on a system whose own libfabric is 1.x.
import test from 'ava'
import { fabricInfo } from 'weftnet'
import { peer } from '../helpers/child.mjs'
import { MiB, manager, pattern } from '../helpers/fabric.mjs'

test('messages and remote memory pass between libfabric 1 and 2', async (t) => {
  const echo = async (connection, { fabricInfo, allocate }) => {
    const { data } = allocate(4 << 20)
    connection.send(fabricInfo().version)
    connection.send(connection.expose(data, 'readwrite').token)
    for (;;) await connection.sendZeroCopy(data.subarray(0, (await connection.receiveInto(data)).byteLength))
  }
  const owner = manager(t)
  const [, connection] = await peer(t, owner, echo, {}, { env: { WEFTNET_LIBFABRIC: '' } })
  t.deepEqual([`${(await connection.receive()).data}`[0], fabricInfo().version[0]], ['1', '2'])
  const [{ data: token }, { data: target }] = [await connection.receive(), owner.allocate(3 * MiB)]
  for (const size of [0, 50, 3 * MiB]) {
    await Promise.all([connection.receiveInto(target), connection.send(pattern(size))])
    t.true(target.subarray(0, size).equals(pattern(size)))
  }
  await connection.write(token, pattern(3 * MiB, 1))
  await connection.read(token, target)
  t.true(target.equals(pattern(3 * MiB, 1)))
})
