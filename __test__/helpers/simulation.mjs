// Links and a clock for the rules of calls and topics, in memory. A seed decides what happens next.
import { seeded } from './fabric.mjs'

export const SEEDS = Number(process.env.WEFTNET_RULE_SEEDS ?? 40)

class SimulatedLink {
  remoteAddress = { host: 'simulated', port: 0, provider: 'none' }
  /** Set these two before the first step. */
  peer
  multiplexer
  isFrozen = false
  #world
  #capacity
  #inFlight = []
  #waiting = []
  #state = 'open'

  constructor(world) {
    this.#world = world
    this.#capacity = [1, 4, 1000][world.random(3)]
  }

  trySend(parts, tag) {
    if (this.#waiting.length > 0 || this.#inFlight.length >= this.#capacity) return false
    this.#put(parts, tag)
    return true
  }

  /** It reads the parts as late as a connection may. */
  send(parts, tag, done) {
    if (this.#state === 'closed') this.soon(done)
    else this.#waiting.push({ parts, tag, done })
  }

  sendZeroCopy(parts, tag, done) {
    this.send(parts, tag, done)
  }

  #put(parts, tag) {
    const data = Buffer.allocUnsafeSlow(parts.reduce((size, part) => size + part.length, 0))
    if (data.length > 1 << 20) throw new Error(`a message has ${data.length} bytes`)
    data.set(Buffer.concat(parts))
    this.#inFlight.push([data, tag])
  }

  isRegion(view) {
    return view.length % 2 === 1
  }

  allocate(length) {
    return Buffer.allocUnsafeSlow(length)
  }

  cork() {}

  yieldToPromises() {}

  soon(action) {
    this.#world.clock.after(0, action)
  }

  close() {
    if (this.#state === 'open') this.#state = 'closing'
  }

  destroy(reason) {
    if (reason.code === 'ERR_PROTOCOL') this.#world.violations.push(reason.message)
    for (const link of [this, this.peer]) link.#end(reason)
  }

  #end(error) {
    if (this.#state === 'closed') return
    this.#state = 'closed'
    this.#world.links.delete(this)
    this.soon(() => {
      for (const { done } of this.#waiting.splice(0)) done()
      this.multiplexer.handleClose(error)
    })
  }

  get canStep() {
    return !this.isFrozen && (this.#inFlight.length + this.#waiting.length > 0 || this.#state === 'closing')
  }

  step() {
    if (this.#inFlight.length > 0) {
      this.peer.multiplexer.handleMessage(...this.#inFlight.shift())
    } else if (this.#waiting.length > 0) {
      const { parts, tag, done } = this.#waiting.shift()
      this.#put(parts, tag)
      done()
    } else {
      for (const link of [this, this.peer]) link.#end(undefined)
    }
  }
}

export class World {
  links = new Set()
  violations = []
  #time = 0
  #timers = new Set()
  clock = {
    now: () => this.#time,
    after: (ms, action) => {
      const timer = { at: this.#time + ms, action }
      this.#timers.add(timer)
      return () => this.#timers.delete(timer)
    },
  }

  constructor(seed) {
    this.random = seeded(seed)
  }

  pick(choices) {
    return choices[this.random(choices.length)]
  }

  sleep(ms) {
    return new Promise((resolve) => this.clock.after(ms, resolve))
  }

  /** Each end gets a link, and returns its session. */
  connect(...ends) {
    const links = ends.map(() => new SimulatedLink(this))
    return links.map((link, index) => {
      this.links.add(link)
      link.peer = links[1 - index]
      const session = ends[index](link)
      link.multiplexer = session.multiplexer
      return session
    })
  }

  /** Runs until nothing is left to happen. */
  async run() {
    for (;;) {
      await new Promise(process.nextTick)
      const ready = [...this.links].filter((link) => link.canStep)
      const timer = [...this.#timers].reduce((first, next) => (first?.at <= next.at ? first : next), undefined)
      if (ready.length > 0 && !(timer?.at <= this.#time)) {
        this.#time += 0.01
        this.pick(ready).step()
      } else if (timer) {
        this.#time = Math.max(this.#time, timer.at)
        this.#timers.delete(timer)
        timer.action()
      } else {
        return
      }
    }
  }
}
