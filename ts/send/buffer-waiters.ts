// The `acquireBuffer` calls that wait for a send buffer, oldest first.
import type { PoolBuffer } from '../binding'
import { nothing, timedOut, watch } from '../common/deadline'
import { type Settlers, settlers } from '../common/promises'
import { type Place, Queue } from '../common/queue'
import type { Address, Deadline } from '../common/types'
import type { Driver } from '../runtime/driver'
import { Hold } from '../runtime/keep-alive'

type Acquirer = Settlers<PoolBuffer> & { stopWatching: () => void }

export class Acquirers {
  readonly #driver: Driver
  readonly #id: number
  readonly #address: Address
  readonly #hold: Hold
  readonly #queue = new Queue<Acquirer>()

  constructor(driver: Driver, id: number, address: Address) {
    this.#driver = driver
    this.#id = id
    this.#address = address
    this.#hold = new Hold(driver)
  }

  get size(): number {
    return this.#queue.size
  }

  wait(deadline: Deadline): Promise<PoolBuffer> {
    deadline.signal?.throwIfAborted()
    const acquirer = { ...settlers<PoolBuffer>(), stopWatching: nothing }
    const place = this.#queue.push(acquirer)
    const expire = (reason: unknown) => this.#leave(place).reject(reason)
    this.serve()
    if (place.isQueued && deadline.timeoutMs === 0) expire(timedOut(this.#address, 'acquire a buffer', 0))
    else if (place.isQueued) acquirer.stopWatching = watch(deadline, this.#address, 'acquire a buffer', expire)
    this.#hold.set(this.size > 0)
    this.#driver.poke()
    return acquirer.promise
  }

  serve(): void {
    for (let place = this.#queue.first; place; place = this.#queue.first) {
      try {
        const buffer = this.#driver.core.acquire(this.#id)
        if (!buffer) return
        const { resolve } = this.#leave(place)
        if (this.#driver.isOverdue()) this.#driver.soon(() => resolve(buffer))
        else resolve(buffer)
      } catch (error) {
        this.#leave(place).reject(error)
      }
    }
  }

  fail(error: Error): void {
    for (let place = this.#queue.first; place; place = this.#queue.first) this.#leave(place).reject(error)
  }

  #leave(place: Place<Acquirer>): Acquirer {
    this.#queue.remove(place)
    place.value.stopWatching()
    this.#hold.set(this.size > 0)
    return place.value
  }
}
