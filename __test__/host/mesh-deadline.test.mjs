import { setTimeout as sleep } from 'node:timers/promises'
import test from 'ava'
import { Mesh } from 'weftnet'
import { codeOf, freePort, manager } from '../helpers/fabric.mjs'

test('peer gives up by its default deadline when every connection is destroyed at once', async (t) => {
  const mesh = await Mesh.listen(freePort, { manager: manager(t) })
  const other = await Mesh.listen(freePort, { manager: manager(t), admit: () => sleep(500, true) })
  mesh.on('connection', (connection) => connection.destroy())
  other.on('disconnect', () => {})
  t.is(await codeOf(mesh.peer(other.address)), 'ETIMEDOUT')
})
